"""Loss masks: a value for each token, which is 0 if the token is not to be a target."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardeck._core import Opened
from shardeck._corpus import flat
from shardeck._corpus.parts import Part
from shardeck._corpus.places import Place
from shardeck._corpus.sizes import what_it_is

#: A token file's mask has its name and then this, unless the user names another file.
SUFFIX = ".loss"


def read(place: Place, part: Part, named: str | None) -> tuple[Part, list[Opened]]:
    """The part with its mask: the file that is `named`, or else any that lies beside it."""
    path = named or part.path + SUFFIX
    if not (named or place.has(path)):
        return part, []
    mask, header = place.open(path, "loss mask"), 0
    if named and flat.is_npy(mask):
        header, shape, by_columns, dtype = flat.npy_header(path, mask)
        if dtype.kind not in "biu" or dtype.itemsize != 1 or by_columns:
            raise ValueError(
                f"the loss mask {path} must have a byte a token, in C order, but has {dtype} of "
                f"shape {shape}: save np.ascontiguousarray(mask, bool)"
            )
        _check_length(path, mask, math.prod(shape), part)
    _check_length(path, mask, mask.size - header, part)
    # datatrove takes any byte but 0 for 1. A file that the user names may be no mask at all.
    if named:
        check_values(f"the loss mask {path}", np.frombuffer(mask.head[header:], np.uint8))
    return part._replace(loss_checksum=mask.checksum, loss_path=named, loss_header=header), [mask]


def _check_length(path: str, mask: Opened, length: int, part: Part) -> None:
    if length != part.tokens:
        kind = "" if flat.is_npy(mask) else what_it_is(mask)
        raise ValueError(
            f"{path} is {'truncated' if length < part.tokens else 'too long'} or does not match "
            f"{part.name}: a loss mask has a byte for each of its {part.tokens:,} tokens, and this "
            f"has {length:,}{kind}"
        )


def first_stray(values: NDArray[Any]) -> int | None:
    """The place of the first value that no mask has."""
    strays = values != values.astype(bool)
    return int(strays.argmax()) if strays.any() else None


def check_values(name: str, values: NDArray[Any]) -> None:
    if (at := first_stray(values)) is not None:
        hint = ". For labels, the mask is labels != -100" * bool((values == -100).any())
        raise ValueError(f"{name} must hold only 0 and 1, but has {values[at]}{hint}")


def check_lengths(first: int, documents: NDArray[Any], masks: NDArray[Any]) -> None:
    """Compares the lengths of some documents, numbered from `first`, with their masks'."""
    for at in np.flatnonzero(documents != masks)[:1]:
        raise ValueError(
            f"loss_masks[{first + at}] has {masks[at]:,} values, but its document has "
            f"{documents[at]:,} tokens"
        )
