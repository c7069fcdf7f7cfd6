"""This process's native threads, as Linux names them."""

from contextlib import suppress
from pathlib import Path

_EXITING = 0x4  # The kernel lists a thread for a moment after it has been joined.


def gloo_threads():
    found = []
    for file in Path("/proc/self/task").glob("*/stat"):
        with suppress(OSError):
            name, rest = file.read_text().split("(", 1)[1].rsplit(")", 1)
            if "gloo" in name and not int(rest.split()[6]) & _EXITING:
                found.append(name)
    return found
