"""`gather`'s peak memory, on two real processes."""

import ctypes
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

import shardeck
from benches.harness import Row, on_two_ranks

RANKS = 2
# name: (samples, the shape of one's result, an argument of `gather`)
CASES = {
    "1e7 floats": (10**7, (), None),
    "1e7 floats, `with_indices=True`": (10**7, (), "with_indices"),
    "1e7 floats, `indices=`": (10**7, (), "indices"),
    "1e5 rows of 256 floats": (10**5, (256,), None),
}


def status(field: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def measure(size: int, shape: tuple[int, ...], argument: str | None) -> tuple[int, int]:
    """How far the process grows during the call, its result included, and the result's bytes."""
    sampler = shardeck.DistributedSampler(size)
    seen, with_indices = np.fromiter(sampler, np.int64), argument == "with_indices"
    indices = seen if argument == "indices" else None
    values = torch.ones(len(sampler), *shape)
    ctypes.CDLL(None).malloc_trim(0)  # or freed memory would be used again, unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status("VmRSS")
    result = shardeck.gather(values, sampler, with_indices=with_indices, indices=indices)
    return status("VmHWM") - before, sum(t.nbytes for t in (result if with_indices else [result]))


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        printed = on_two_ranks(__name__, Path(folder, "store").as_uri())
    reports = map(bytes.splitlines, printed)
    for name, *lines in zip(CASES, *reports, strict=True):
        peak, result = max([int(number) / 1e6 for number in line.split()] for line in lines)
        yield Row(f"Peak memory of `gather`, {name}", peak, result, "MB", "its result", at_most=4)


if __name__ == "__main__":
    dist.init_process_group("gloo", sys.argv[1], world_size=RANKS, rank=int(sys.argv[2]))
    measure(100, (), "with_indices")  # loads the code
    for case in CASES.values():
        print(*measure(*case))
    dist.barrier()
    dist.destroy_process_group()
