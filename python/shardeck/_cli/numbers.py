"""Numbers as people type them."""

import re
from argparse import ArgumentTypeError
from decimal import Decimal

from shardeck._base import show

_NUMBER = re.compile(r"[+-]?(\d+(_\d+)*(\.\d*)?|\.\d+)([eE][+-]?\d{1,3})?", re.ASCII)
_GROUPED = re.compile(r"[1-9]\d{0,2}(,\d{3})+", re.ASCII)


def _decimal(text: str) -> Decimal:
    if len(text) > 100 or not _NUMBER.fullmatch(text.strip()):
        raise ArgumentTypeError(f"{show(text)} is not a number such as 1e10 or 10_000_000")
    return Decimal(text)


def whole(text: str) -> int:
    """10000000, 1e7, 10_000_000, or 10,000,000 as the tables print it."""
    number = _decimal(text.replace(",", "") if _GROUPED.fullmatch(text) else text)
    # 48.000 may be 48,000 written with a point.
    if number != int(number) or re.fullmatch(r"\d+\.\d+", text):
        raise ArgumentTypeError(f"{show(text)} is not a whole number")
    return int(number)


def _items(text: str) -> list[tuple[str | None, str]]:
    items = [item.strip().rpartition("=") for item in text.split(",")]
    for _, _, value in items[1:]:
        if re.fullmatch(r"0\d\d", value):
            raise ArgumentTypeError(f"commas separate the items in {show(text)}: write 10_000")
    names = [name.strip() for name, equals, _ in items if equals]
    if names and len(set(names)) != len(items):
        raise ArgumentTypeError(f"give every item in {show(text)} its own name, or none a name")
    return [(name.strip() if equals else None, value) for name, equals, value in items]


def sizes(text: str) -> tuple[list[int], list[str] | None]:
    """`1e9,5e6` or `web=1e9,code=5e6`, as sizes and names."""
    items = _items(text)
    names = [name for name, _ in items if name is not None]
    return [whole(value) for _, value in items], names or None


def weights(text: str) -> list[float] | dict[str, float]:
    """`3,1` or `web=3,code=1`."""
    items = [(name, float(_decimal(value))) for name, value in _items(text)]
    named = {name: weight for name, weight in items if name is not None}
    return named or [weight for _, weight in items]


def one_or_several(text: str) -> int | range:
    """`14`, or `14-16`, which includes 16."""
    ends = re.fullmatch(r"(.*[\d.]) *(?:[-\u2013]|\.\.) *(\d.*)", text.strip())
    if ends is None:
        return whole(text)
    first, last = map(whole, ends.groups())
    if not 0 <= first <= last:
        raise ArgumentTypeError(f"{show(text)} must run upwards from 0 or more, as in 14-16")
    return range(first, last + 1)


def in_source(text: str) -> tuple[str | None, int]:
    """`5`, or `code:5`."""
    name, colon, number = text.rpartition(":")
    return name.strip() if colon else None, whole(number.strip())
