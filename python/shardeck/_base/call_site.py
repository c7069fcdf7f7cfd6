"""Where in the user's program a call comes from."""

import inspect
from typing import TypeAlias

#: The file's name and the line of each caller. It is equal on all ranks that run the same code.
Site: TypeAlias = tuple[tuple[str, int], ...]


def call_site() -> Site:
    lines, frame = [], inspect.currentframe()
    while frame is not None:
        if not str(frame.f_globals.get("__name__")).startswith("shardeck."):
            lines.append((frame.f_code.co_filename.rpartition("/")[2], frame.f_lineno))
        frame = frame.f_back
    return tuple(lines)
