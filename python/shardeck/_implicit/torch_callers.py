"""What torch itself is doing with our objects: its loaders, samplers and checkpoints."""

from functools import partial
from typing import Any
from weakref import ref

from torch.utils.data import RandomSampler, Subset

from shardeck._implicit.host import Hosted, dealer_of
from shardeck._implicit.stack import NEAR, caller, callers
from shardeck._run import Consumer

_BATCHERS = ("torch.utils.data.sampler", "torchdata.stateful_dataloader.sampler")


def consumer_of(sampler: Hosted) -> Consumer:
    """What is asking the sampler for its first index."""
    if (frame := caller("_next_index", "torch.utils.data.dataloader", depth=NEAR)) is None:
        return Consumer(1 if dealer_of(sampler).batching.yields_batches else None)
    loader = frame.f_locals["self"]
    held = vars(loader)  # torch keeps none of these in public
    batcher, workers = held["_index_sampler"], held["_num_workers"]
    # The iterator itself is not kept: it must end with the loop, and its workers with it.
    received = partial(min, held["_task_info"], default=None) if workers else None
    # The loader keeps its latest iterator, for the sake of its workers or of torchdata's state.
    lingers = held["_persistent_workers"] or type(loader).__module__.startswith("torchdata.")
    consumer = Consumer(None, received, lingers=lingers, iterator=None if lingers else ref(loader))
    if held.get("_in_order", True):
        if batcher is sampler:
            return consumer._replace(steps_a_batch=1)
        if type(batcher).__module__ in _BATCHERS and batcher.sampler is sampler:
            return consumer._replace(steps_a_batch=batcher.batch_size, drop_last=batcher.drop_last)
    return consumer


def dataset_being_loaded() -> Any:
    """That of the loader of torch's that is asking a sampler for an index, or else an empty one."""
    frame = caller("_next_index", "torch.utils.data.dataloader", depth=NEAR)
    return () if frame is None else vars(frame.f_locals["self"])["_dataset"]


def is_under_a_subset() -> bool:
    """Whether a `Subset` is asking for an item. Only this tells a dataset that it is in one."""
    frames = callers("torch.utils.data.dataset", depth=NEAR)
    return any(isinstance(frame.f_locals.get("self"), Subset) for frame in frames)


def is_measuring_to_shuffle() -> bool:
    """Whether the caller of a dataset's `__len__` is a sampler of torch's that shuffles it."""
    for frame in callers("torch.utils.data.sampler", "torch.utils.data.distributed", depth=1):
        if isinstance(frame.f_locals.get("self"), RandomSampler) or frame.f_locals.get("shuffle"):
            # Our Trainer puts a sampler of ours in that one's place.
            return not any(callers("shardeck.integrations.transformers"))
    return False


def is_saving() -> bool:
    """Whether `dcp.save` is calling, which saves a key that several ranks hold from any one."""
    return any(callers("torch.distributed.checkpoint.state_dict_saver"))


def is_loading_foreign(name: str) -> bool:
    """Whether `dcp.load` is asking for a state to fill from another make of loader's, at `name`.

    It fails on a missing key before the loader sees any, so only now can we say what is wrong.
    """
    for frame in callers("torch.distributed.checkpoint.state_dict_loader", depth=1):
        saved = frame.f_locals["storage_reader"].read_metadata().state_dict_metadata
        return any(key.startswith(f"{name}.") for key in saved) and f"{name}.order" not in saved
    return False
