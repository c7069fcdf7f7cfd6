"""Loss masks: a value for each token, which is 0 if the token is not to be a target."""

import math
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardeck._core import Opened
from shardeck._files import Place
from shardeck._formats import flat
from shardeck._formats.parts import Part
from shardeck._formats.sizes import what_it_is

#: A token file's mask has its name and then this, unless the user names another file.
SUFFIX = ".loss"
NO_TARGET = (
    "A target needs a 1. transformers gives assistant_masks of 0 if the chat template has no "
    "{% generation %} markers"
)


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
        shorter, longer = sorted((length, part.tokens))
        if longer in (2 * shorter, 4 * shorter, 8 * shorter):
            kind += ". Check the tokens' dtype, and that the mask's is bool or uint8"
        raise ValueError(
            f"{path} is {'truncated' if length < part.tokens else 'too long'} or does not match "
            f"{part.name}: a loss mask has a byte for each of its {part.tokens:,} tokens, and this "
            f"has {length:,}{kind}"
        )


def doubts_about_pairs(parts: Sequence[Part]) -> Iterator[str]:
    """Shards often have one size, and then only the names show that a mask is another file's."""
    pairs = [(part.path, part.loss_path) for part in parts if part.loss_path]
    files, masks = ([pair[side] for pair in pairs] for side in (0, 1))
    own, theirs = _numbers(files), _numbers(masks)
    if len(set(masks)) < len(masks):
        yield "loss_masks names one file for several token files: name each file's own mask"
    elif own != theirs and sorted(own) == sorted(theirs):
        at = next(at for at, numbers in enumerate(own) if numbers != theirs[at])
        yield (
            f"{files[at]} is given the loss mask {masks[at]}, whose name has another number: pass "
            "paths and loss_masks as lists in the same order"
        )


def _numbers(paths: list[str]) -> list[list[int]]:
    """Those in each path, from where the paths begin to differ."""
    shared = len(os.path.commonprefix(paths).rstrip("0123456789"))  # noqa: RUF071 (within names)
    return [list(map(int, re.findall("[0-9]+", path[shared:]))) for path in paths]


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
