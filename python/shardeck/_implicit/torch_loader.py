"""torch's and torchdata's own loaders, which batch a sampler's indices and read ahead."""

from functools import partial
from typing import Any
from weakref import ref

from torch.utils.data import RandomSampler

from shardeck._implicit.host import Hosted, dealer_of
from shardeck._implicit.stack import NEAR, callers
from shardeck._run import Consumer

_BATCHERS = ("torch.utils.data.sampler", "torchdata.stateful_dataloader.sampler")


def consumer_of(sampler: Hosted) -> Consumer:
    """What is asking the sampler for its first index."""
    frames = callers("torch.utils.data.dataloader", depth=NEAR)
    loader = next((f.f_locals["self"] for f in frames if f.f_code.co_name == "_next_index"), None)
    if loader is None:
        return Consumer(1 if dealer_of(sampler).batching.yields_batches else None)
    held = vars(loader)  # torch keeps none of these in public
    batcher, workers = held["_index_sampler"], held["_num_workers"]
    # The iterator itself is not kept: it must end with the loop, and its workers with it.
    received = partial(_first_waiting, held["_task_info"]) if workers else None
    # The loader keeps its latest iterator, for the sake of its workers or of torchdata's state.
    lingers = held["_persistent_workers"] or type(loader).__module__.startswith("torchdata.")
    consumer = Consumer(None, received, lingers=lingers, iterator=None if lingers else ref(loader))
    if held.get("_in_order", True):
        if batcher is sampler:
            return consumer._replace(steps_a_batch=1)
        if type(batcher).__module__ in _BATCHERS and batcher.sampler is sampler:
            return consumer._replace(steps_a_batch=batcher.batch_size, drop_last=batcher.drop_last)
    return consumer


def is_measuring_to_shuffle() -> bool:
    """Whether the caller of a dataset's `__len__` is a sampler of torch's that shuffles it."""
    for frame in callers("torch.utils.data.sampler", "torch.utils.data.distributed", depth=1):
        if isinstance(frame.f_locals.get("self"), RandomSampler) or frame.f_locals.get("shuffle"):
            # Our Trainer puts a sampler of ours in that one's place.
            return not any(callers("shardeck.integrations.transformers"))
    return False


def _first_waiting(prefetched: dict[int, Any]) -> int | None:
    return min(prefetched, default=None)
