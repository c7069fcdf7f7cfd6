"""Naming a framework's release in a message."""

import sys


def version_of(package: str) -> str:
    """As in "lightning 2.6.0"."""
    root = package.partition(".")[0]
    return f"{root} {getattr(sys.modules[root], '__version__', 'of unknown version')}"
