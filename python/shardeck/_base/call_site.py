"""Where in the user's program a call comes from, and whether it is training."""

import inspect
import sys
from typing import TypeAlias

#: The file's name and the line of each caller. It is equal on all ranks that run the same code.
Site: TypeAlias = tuple[tuple[str, int], ...]

# torch's loaders reach a sampler by other lines in their first pass than in later ones.
_LIBRARIES = ("shardeck.", "torch.", "torchdata.")


def call_site() -> Site:
    lines, frame = [], inspect.currentframe()
    while frame is not None:
        if not str(frame.f_globals.get("__name__")).startswith(_LIBRARIES):
            lines.append((frame.f_code.co_filename.rpartition("/")[2], frame.f_lineno))
        frame = frame.f_back
    return tuple(lines)


def has_gradients() -> bool:
    """False under `torch.no_grad`. Only torch's classes make passes, so torch is loaded."""
    return bool(sys.modules["torch"].is_grad_enabled())
