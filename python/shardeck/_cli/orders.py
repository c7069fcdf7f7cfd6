"""Rebuilding a run's order from a saved state or from flags."""

from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardeck._base import Inputs, Position, changed, kinds_of, show
from shardeck._orders import Blocks, Mixture, Order, Shuffle, UnshuffledMixture, Weighted
from shardeck._plans import Batching, Fixed, GroupedBatches, TokenBatches
from shardeck._state import Data, codec, rests_in

_PARAMETERS = (
    *("size", "no_shuffle", "chunk", "seed", "sources", "weights", "epoch_size"),
    *("no_replacement", "open_blocks", "lanes", "max_tokens", "cost", "max_rows", "too_long"),
    *("group_by_source", "global_batch_size", "steps_per_epoch", "key", "scale"),
)
_BATCHINGS = kinds_of(Batching)  # type: ignore[type-abstract]
_ORDERS = kinds_of(Order)  # type: ignore[type-abstract]
#: Each array that some order needs, with its help. A mixture's sources may each have their own.
SOURCE_ARRAYS = {name: about for cls in _ORDERS.values() for name, about in cls.arrays.items()}
#: Those, and the ones that a batching needs.
ARRAYS = SOURCE_ARRAYS | {
    name: about for cls in _BATCHINGS.values() for name, about in cls.arrays.items()
}


def mapped_array(flag: str, text: str) -> NDArray[Any]:
    path = Path(text).expanduser()  # A shell leaves a ~ that follows "=" as it is.
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except OSError as error:
        raise ValueError(f"{flag} {path}: {error.strerror}") from None
    except (ValueError, EOFError) as error:
        raise ValueError(f"{flag} {path} is not an array from numpy.save: {error}") from None


class _ArrayFiles:
    """One flag's .npy files: `NAME=FILE` for a mixture's source, and `FILE` for all else."""

    def __init__(self, flag: str, given: list[str]) -> None:
        self._flag = flag
        # A path may hold "=" too, as in seed=3/blocks.npy.
        plain = [text for text in given if "=" not in text or Path(text).exists()]
        self._default = plain[-1:]
        self._named = [text for text in given if text not in plain]
        self._unused = {*self._default, *self._named}
        self._askers: list[str | None] = []  # None is the whole run

    def given_for(self, source: str | None) -> str | None:
        own = [text for text in self._named if source is not None and text.startswith(f"{source}=")]
        return next(reversed(own or self._default), None)

    def read(self, source: str | None, why: str) -> NDArray[Any]:
        self._askers.append(source)
        if source is None and self._named and not self._default:
            raise ValueError(
                f"{self._flag} {self._named[-1]}: No such file, and NAME=FILE is only for a "
                "sampler that is a source of a mixture"
            )
        if (text := self.given_for(source)) is None:
            where, how = (f"in source {source!r}: ", f" {source}=FILE") if source else ("", "")
            others = f", where you passed {show(self._named)}" if self._named else ""
            raise ValueError(f"{where}{why}: pass {self._flag}{how}{others}")
        self._unused.discard(text)
        text = text.removeprefix(f"{source}=") if text in self._named else text
        return mapped_array(self._flag, text)

    def check_all_used(self, why: str) -> None:
        if not self._unused:
            return
        if not self._askers:
            raise ValueError(f"{self._flag} does not apply: {why}")
        sources = [source for source in dict.fromkeys(self._askers) if source is not None]
        raise ValueError(
            f"{self._flag} {min(self._unused)} is not used: give one file for "
            + (f"each of the sources {show(sources)}, as NAME=FILE" if sources else "the whole run")
        )


class Flags(Inputs):
    """Hands out flags and remembers which, so that one given in vain is reported."""

    def __init__(self, args: Namespace) -> None:
        self._values = vars(args)
        self._unused = {name for name in _PARAMETERS if self._values.get(name) is not None}
        self.arrays = {name: _ArrayFiles(flag(name), self.get(name, [])) for name in ARRAYS}
        #: The source that these flags are for, as `outer/inner` in a nest.
        self.source: str | None = None

    def get(self, name: str, default: Any = None) -> Any:
        self._unused.discard(name)
        return default if self._values.get(name) is None else self._values[name]

    def need(self, name: str, why: str) -> Any:
        if name in ARRAYS:
            return self.arrays[name].read(self.source, why)
        if (value := self.get(name)) is None:
            raise ValueError(f"{why}: pass {flag(name)}")
        return value

    def of_source(self, name: str) -> "Flags":
        # It shares the record of what was used.
        return changed(self, source=name if self.source is None else f"{self.source}/{name}")

    def check_all_used(self, why: str) -> None:
        if self._unused:
            raise ValueError(f"{flag(min(self._unused))} does not apply: {why}")
        for given in self.arrays.values():
            given.check_all_used(why)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def batching_from(flags: Flags) -> tuple[Batching, Position | None, Data]:
    """The batching with its order; and from a state, the saved position and the corpora's facts."""
    if flags.get("state") is None:
        batching = _from_flags(flags)
        flags.check_all_used(f"the other flags describe a {batching.describe()['kind']} order")
        return batching, None, {}
    position, saved = codec.read(flags.get("saved"))
    flags.get("key")  # which has chosen that state
    data = codec.pop_data(saved)
    try:
        kind = saved["kind"]
        cls = _BATCHINGS.get(kind, Fixed) if isinstance(kind, str) else Fixed
        batching = cls.from_description(saved, flags)
    except KeyError as error:
        raise ValueError(f"state's order is missing the field {error}") from None
    flags.check_all_used("the state describes the order")
    _check_sources_arrays(saved, flags)
    try:  # this is also the check that the other arrays are the run's own
        position = batching.restore(saved, position, remix=False)[1]
    except ValueError as error:
        given = " and ".join(flag(name) for name in ARRAYS if flags.get(name))
        raise ValueError(f"{error}. Pass the run's own {given}" if given else str(error)) from None
    return batching.over(batching.order.reading(rests_in(batching.order, data))), position, data


def _check_sources_arrays(saved: dict[str, Any], flags: Flags) -> None:
    """Blames the file, not the state. A load would not check a source that a remix has dropped."""
    cls = _ORDERS.get(saved["kind"])
    if isinstance(saved.get("samples"), dict):
        _check_sources_arrays(saved["samples"], flags)
    elif cls and issubclass(cls, Mixture):
        names = saved.get("history", saved)["names"]
        for at, order in enumerate(saved.get("orders", ())):
            if order is not None:
                _check_sources_arrays(order, flags.of_source(names[at] if names else str(at)))
    elif cls and flags.source is not None:
        for array in cls.arrays:
            if cls.from_description(saved, flags).describe() != saved:
                given = flags.arrays[array].given_for(flags.source)
                raise ValueError(
                    f"{flag(array)} {given} is not the array that source {flags.source!r} had: "
                    f"pass its own as {flag(array)} {flags.source}=FILE"
                )


def _from_flags(flags: Flags) -> Batching:
    seed = flags.get("seed", 0)
    order: Order
    if (size := flags.get("size")) is not None:
        order = Shuffle(size, not flags.get("no_shuffle"), seed, flags.get("chunk", 1))
    elif (sources := flags.get("sources")) is not None:
        weights = flags.need("weights", "a mixture has weights")
        epoch_size = flags.need("epoch_size", "a mixture has an epoch size")
        cls = UnshuffledMixture if flags.get("no_shuffle") else Mixture
        order = cls(sources[0], sources[1], weights, epoch_size, seed, chunk=flags.get("chunk", 1))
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
