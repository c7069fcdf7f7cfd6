"""Numbers as people type them, in a flag or in a recipe."""

import re
from fractions import Fraction

_NUMBER = re.compile(r"[+-]?(\d+(_\d+)*(\.\d*)?|\.\d+)([eE][+-]?\d{1,3})?", re.ASCII)
_GROUPED = re.compile(r"[1-9]\d{0,2}(,\d{3})+", re.ASCII)
_UNITS = {"K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}


def number(text: str) -> Fraction | None:
    """0.5, 6e5, 1_000 or 300B."""
    text = text.strip()
    unit = _UNITS.get(text[-1:].upper(), 1)
    digits = text if unit == 1 else text[:-1].rstrip()
    if len(text) > 100 or not _NUMBER.fullmatch(digits):
        return None
    return Fraction(digits.replace("_", "")) * unit


def whole(text: str) -> int | None:
    """Also 10,000,000, as the tables print it."""
    found = number(text.replace(",", "") if _GROUPED.fullmatch(text) else text)
    # 48.000 may be 48,000 written with a point.
    if found is None or found.denominator > 1 or re.fullmatch(r"\d+\.\d+", text):
        return None
    return int(found)


def brief(count: int) -> str:
    """To three digits: 2.05T."""
    count = int(float(f"{count:.3g}"))
    name = ["", *(name for name, unit in _UNITS.items() if unit <= count)][-1]
    return f"{count / _UNITS.get(name, 1):.3g}{name}"
