"""Rebuilding a run's order from a saved state or from flags."""

from argparse import Namespace
from typing import Any

from shardeck._base import codec
from shardeck._base.codec import Position
from shardeck._base.described import kinds_of
from shardeck._cli import files
from shardeck._orders.base import Order
from shardeck._orders.blocks import Blocks
from shardeck._orders.mixture import Mixture
from shardeck._orders.shuffle import Shuffle
from shardeck._orders.weighted import Weighted
from shardeck._plans.base import Batching
from shardeck._plans.fixed import Fixed
from shardeck._plans.groups import GroupedBatches
from shardeck._plans.tokens import TokenBatches
from shardeck._run.fingerprints import Data

_PARAMETERS = (
    *("size", "no_shuffle", "seed", "sources", "weights", "epoch_size"),
    *("no_replacement", "open_blocks", "lanes", "max_tokens", "cost", "max_rows", "too_long"),
    *("group_by_source", "global_batch_size"),
)
_BATCHINGS = kinds_of(Batching)  # type: ignore[type-abstract]
#: Each array that some order or batching needs, with its help.
ARRAYS = {
    name: summary
    for cls in (*kinds_of(Order).values(), *_BATCHINGS.values())  # type: ignore[type-abstract]
    for name, summary in cls.arrays.items()
}


class Flags:
    """Hands out flags and remembers which, so that one given in vain is reported."""

    def __init__(self, args: Namespace) -> None:
        self._values = vars(args)
        names = (*_PARAMETERS, *ARRAYS, "steps_per_epoch", "key")
        self._unused = {name for name in names if self._values[name] is not None}

    def get(self, name: str, default: Any = None) -> Any:
        self._unused.discard(name)
        return default if self._values[name] is None else self._values[name]

    def need(self, name: str, why: str) -> Any:
        if self.get(name) is None:
            raise ValueError(f"{why}: pass {flag(name)}")
        return files.read_array(flag(name), self.get(name)) if name in ARRAYS else self.get(name)

    def of_source(self, name: str) -> "Flags":
        return self

    def check_all_used(self, why: str) -> None:
        if self._unused:
            raise ValueError(f"{flag(min(self._unused))} does not apply: {why}")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def batching_from(flags: Flags) -> tuple[Batching, Position | None, Data]:
    """The batching with its order; and from a state, the saved position and the corpora's facts."""
    if (path := flags.get("state")) is None:
        batching = _from_flags(flags)
        flags.check_all_used(f"the other flags describe a {batching.describe()['kind']} order")
        return batching, None, {}
    position, saved = codec.read(files.read_state(path, flags.get("key")))
    data = codec.pop_data(saved)
    try:
        kind = saved["kind"]
        cls = _BATCHINGS.get(kind, Fixed) if isinstance(kind, str) else Fixed
        batching = cls.from_description(saved, flags)
    except KeyError as error:
        raise ValueError(f"state's order is missing the field {error}") from None
    flags.check_all_used("the state describes the order")
    # This is also the check that the arrays are the run's own.
    return batching, batching.restore(saved, position, remix=False)[1], data


def _from_flags(flags: Flags) -> Batching:
    seed = flags.get("seed", 0)
    order: Order
    if (size := flags.get("size")) is not None:
        order = Shuffle(size, not flags.get("no_shuffle"), seed)
    elif (sources := flags.get("sources")) is not None:
        weights = flags.need("weights", "a mixture has weights")
        epoch_size = flags.need("epoch_size", "a mixture has an epoch size")
        order = Mixture(sources[0], sources[1], weights, epoch_size, seed)
    elif flags.get("sample_weights") is not None:
        epoch_size = flags.need("epoch_size", "weighted draws have an epoch size")
        weights = flags.need("sample_weights", "")
        order = Weighted(weights, epoch_size, not flags.get("no_replacement"), seed)
    elif flags.get("block_sizes") is not None:
        sizes = flags.need("block_sizes", "")
        order = Blocks(sizes, flags.get("open_blocks", 16), flags.get("lanes", 1), seed)
    else:
        raise ValueError(
            "describe the order with --state, --size, --sources, --sample-weights or --block-sizes"
        )
    if flags.get("max_tokens") is not None:
        return TokenBatches.from_inputs(order, flags)
    if flags.get("group_by_source") or flags.get("groups") is not None:
        return GroupedBatches.from_inputs(order, flags)
    return Fixed.from_inputs(order, flags)
