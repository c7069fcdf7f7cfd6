"""Rebuilding a run's order from a saved state or from flags."""

from argparse import Namespace
from typing import Any

from shardeck._base import codec
from shardeck._base.checks import show
from shardeck._inspector import files
from shardeck._orders.base import Order
from shardeck._orders.blocks import Blocks
from shardeck._orders.mixture import Mixture
from shardeck._orders.shuffle import Shuffle
from shardeck._plans.tokens import TokenBatches
from shardeck._orders.weighted import Weighted
from shardeck._base.codec import Place

_PARAMETERS = (
    *("size", "no_shuffle", "seed", "sources", "weights", "epoch_size"),
    *("no_replacement", "open_blocks", "lanes", "max_tokens", "cost"),
)
_ARRAYS = ("sample_weights", "block_sizes", "lengths")


class _Flags:
    """Hands out flags and remembers which, so that one given in vain is reported."""

    def __init__(self, args: Namespace) -> None:
        self._values = vars(args)
        names = (*_PARAMETERS, *_ARRAYS, "steps_per_epoch", "key")
        self._unused = {name for name in names if self._values[name] is not None}

    def get(self, name: str, default: Any = None) -> Any:
        self._unused.discard(name)
        return default if self._values[name] is None else self._values[name]

    def need(self, name: str, why: str) -> Any:
        if self.get(name) is None:
            raise ValueError(f"{why}: pass {_flag(name)}")
        return files.read_array(_flag(name), self.get(name)) if name in _ARRAYS else self.get(name)

    def check_all_used(self, why: str) -> None:
        if self._unused:
            raise ValueError(f"{_flag(min(self._unused))} does not apply: {why}")


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def order_from(args: Namespace) -> tuple[Order | TokenBatches, Place | None]:
    """The order, and the saved place if there is a state."""
    flags = _Flags(args)
    if args.state is None:
        order = _from_flags(flags)
        flags.check_all_used(f"the other flags describe a {order.describe()['kind']} order")
        return order, None
    place, saved = codec.read(files.read_state(args.state, flags.get("key")), files.MAX_BYTES)
    try:
        order = _from_description(saved, flags)
    except KeyError as error:
        raise ValueError(f"state's order is missing the field {error}") from None
    flags.check_all_used("the state describes the order")
    # This is also the check that the arrays are the run's own.
    return order, order.restore(saved, place, remix=False)[1]


def _from_flags(flags: _Flags) -> Order | TokenBatches:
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
    if (max_tokens := flags.get("max_tokens")) is None:
        return order
    lengths = flags.need("lengths", "token batches need each sample's length")
    cost, steps = flags.get("cost", "padded"), flags.get("steps_per_epoch")
    return TokenBatches(order, lengths, max_tokens, cost, steps)


def _from_description(saved: Any, flags: _Flags) -> Order | TokenBatches:
    if saved["kind"] != "tokens":
        return _samples_from(saved, flags)
    lengths = flags.need("lengths", _not_held("the samples' lengths"))
    samples, steps = _samples_from(saved["samples"], flags), flags.get("steps_per_epoch")
    return TokenBatches(samples, lengths, saved["max_tokens"], saved["cost"], steps)


def _samples_from(saved: Any, flags: _Flags) -> Order:
    kind = saved["kind"] if isinstance(saved, dict) else saved
    if kind == "shuffle":
        return Shuffle(saved["size"], saved["shuffle"], saved["seed"])
    if kind == "mixture":
        return Mixture.from_description(saved)
    if kind == "weighted":
        weights = flags.need("sample_weights", _not_held("the samples' weights"))
        return Weighted(weights, saved["epoch_size"], saved["replacement"], saved["seed"])
    if kind == "blocks":
        sizes = flags.need("block_sizes", _not_held("the blocks' sizes"))
        return Blocks(sizes, saved["open_blocks"], saved["lanes"], saved["seed"])
    raise ValueError(f"state's order is of the unknown kind {show(kind)}")


def _not_held(what: str) -> str:
    return f"this order needs {what}, which a state does not hold; save them with numpy.save"
