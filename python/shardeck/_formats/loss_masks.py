"""Loss masks: a value for each token, which is 0 if the token is not to be a target."""

import math
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardeck._core import Opened
from shardeck._files import Place, Places
from shardeck._formats import npy
from shardeck._formats.foreign import what_it_is
from shardeck._formats.parts import Part

#: A token file's mask has its name and then this, unless the user names another file.
SUFFIX = ".loss"
NO_TARGET = (
    "A target needs a 1. transformers gives assistant_masks of 0 if the chat template has no "
    "{% generation %} markers"
)
_NAME = re.compile(r"(?<!attention_)(?<!attn_)mask[^.]*\.(npy|bin)$", re.IGNORECASE)
_numbers = re.compile("[0-9]+").findall


def read(place: Place, part: Part, named: str | None) -> tuple[Part, Opened | None]:
    """The part with its mask: the file that is `named`, or else any that lies beside it."""
    path = named or part.path + SUFFIX
    if not (named or place.has(path)):
        return part, None
    mask, header = place.open(path, "loss mask"), 0
    if named and npy.is_one(mask):
        header, shape, by_columns, dtype = npy.header_of(path, mask)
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
    return part._replace(loss_checksum=mask.checksum, loss_path=named, loss_header=header), mask


def _check_length(path: str, mask: Opened, length: int, part: Part) -> None:
    if length != part.tokens:
        kind = "" if npy.is_one(mask) else what_it_is(mask)
        shorter, longer = sorted((length, part.tokens))
        if longer in (2 * shorter, 4 * shorter, 8 * shorter):
            kind += ". Check the tokens' dtype, and that the mask's is bool or uint8"
        raise ValueError(
            f"{path} is {'truncated' if length < part.tokens else 'too long'} or does not match "
            f"{part.name}: a loss mask has a byte for each of its {part.tokens:,} tokens, and this "
            f"has {length:,}{kind}"
        )


def check_pairs(parts: Sequence[Part]) -> None:
    """Shards often have one size, and then only the names show that a mask is another file's."""
    files = [part.path for part in parts if part.loss_path]
    masks = [part.loss_path for part in parts if part.loss_path]
    if len(set(masks)) < len(masks):
        raise ValueError(
            "loss_masks names one file for several token files: name each file's own mask"
        )
    own, theirs = _differing_numbers(files), _differing_numbers(masks)
    if own != theirs and sorted(own) == sorted(theirs):
        at = next(at for at, numbers in enumerate(own) if numbers != theirs[at])
        raise ValueError(
            f"{files[at]} is given the loss mask {masks[at]}, whose name has another number: pass "
            "paths and loss_masks as lists in the same order"
        )


def _differing_numbers(paths: list[str]) -> list[list[int]]:
    shared = len(os.path.commonprefix(paths).rstrip("0123456789"))  # noqa: RUF071 (within names)
    return [list(map(int, _numbers(path[shared:]))) for path in paths]


def check_none_is_unnamed(places: Places, parts: Sequence[Part]) -> None:
    """Looks in each bare part's folder for a mask that has its numbers and its length."""
    bare = [part for part in parts if part.format in ("flat", "npy") and part.loss_checksum is None]
    masks: dict[tuple[str, ...], list[str]] = {}
    for folder, path in {os.path.dirname(part.path): part.path for part in bare}.items():
        names = map(os.path.basename, places.of(path).seen_in(folder))
        for name in sorted(filter(_NAME.search, names)):
            masks.setdefault((folder, *_numbers(name)), []).append(os.path.join(folder, name))
    for part in bare:
        folder, name = os.path.split(part.path)
        for mask in masks.get((folder, *_numbers(name)), ()):
            if mask != part.path and _length(places.of(mask), mask) == part.tokens:
                raise ValueError(
                    f"{mask} seems to be the loss mask of {part.path}, whose every token would be "
                    "a target: name the masks as loss_masks. To do without, give Corpus the files "
                    "as a list"
                )


def _length(place: Place, path: str) -> int | None:
    with suppress(OSError, ValueError):
        mask = place.open(path, "loss mask")
        return math.prod(npy.header_of(path, mask)[1]) if npy.is_one(mask) else mask.size
    return None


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
