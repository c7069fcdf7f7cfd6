"""What a process shares with the workers that it starts, and with no pickle that is stored."""

from multiprocessing.context import get_spawning_popen
from multiprocessing.sharedctypes import RawArray
from typing import Any

# Never freed: a child may outlive its parent's use, and would write into another array.
_ARRAYS: list[Any] = []


def shared_words(count: int) -> Any:
    """Zeros of 64 bits. They can be pickled only while a worker is being started."""
    _ARRAYS.append(words := RawArray("Q", count))
    return words


def is_starting_a_worker() -> bool:
    return get_spawning_popen() is not None
