"""Workers that are forked from a process with a process group.

Before Python 3.11.10, a fork can deadlock if a gloo thread is entering Python, which it does only
after a collective. So this module has a launch of its own, and forks before its first collective.
"""

from itertools import islice

import torch
import torch.distributed as dist
from support.ranks import assert_stream, steps_of, world

from shardeck import DataLoader, Permutation, gather, verify


def check_forked_workers_read_resume_and_outlive_collectives():
    def loader_of(**rest):
        workers = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 90}
        return DataLoader(range(41), 3, shuffle=True, **workers, **rest)

    broken, resumed = loader_of(), loader_of(group=dist.new_group(), persistent_workers=True)
    peeked, running = broken.peek(), iter(broken)
    first = list(islice(running, 2))
    resumed.load_state_dict(broken.state_dict())
    rest = list(resumed)
    assert torch.equal(peeked, first[0])
    assert torch.equal(torch.cat(rest), torch.cat(list(running)))

    # No worker is forked from here on.
    assert_stream(steps_of(first + rest), list(Permutation(41)), 3 * world())
    verify(resumed)
    second = list(resumed)
    assert_stream(steps_of(second), list(Permutation(41, 0, 1)), 3 * world())
    assert gather(torch.cat(second), resumed).tolist() == list(range(41))
