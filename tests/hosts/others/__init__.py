"""Other projects' trainers and loops, for real. `make hosts` installs them and runs these."""
