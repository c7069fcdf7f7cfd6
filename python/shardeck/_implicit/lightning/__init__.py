"""Lightning's Trainer and Fabric."""
