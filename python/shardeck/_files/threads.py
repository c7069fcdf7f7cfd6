"""Many small reads side by side, since each may wait for a mount or a store."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeAlias, TypeVar

from shardeck._files import urls

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
#: It is told how many items are done, and how many there are.
Progress: TypeAlias = Callable[[int, int], None]

# A local thread has up to three files open.
_LOCAL_THREADS, _REMOTE_THREADS = 16, 128
_MOST_TASKS = 2048


def side_by_side(
    work: Callable[[_Item], _Result],
    items: Sequence[_Item],
    paths: Iterable[str],
    progress: Progress = lambda done, total: None,
) -> list[_Result]:
    """As `map`, and with the error of the first item that has one. The work reads `paths`."""
    if len(items) < 2:
        results = list(map(work, items))
        progress(1, 1)
        return results
    results, step = [], -(-len(items) // _MOST_TASKS)
    threads = _REMOTE_THREADS if any(map(urls.is_url, paths)) else _LOCAL_THREADS
    pool = ThreadPoolExecutor(threads, "shardeck")
    try:
        starts = range(0, len(items), step)
        for some in pool.map(lambda at: list(map(work, items[at : at + step])), starts):
            results += some
            progress(len(results), len(items))
    finally:
        # An error or Ctrl-C does not wait for the reads that are under way.
        pool.shutdown(wait=len(results) == len(items), cancel_futures=True)
    return results
