"""datatrove's and nanotron's NAME.ds.

The .ds is bare uint16 or uint32. The .ds.index is where each document ends, in tokens (u64). The
.ds.loss, a byte a token, and the .ds.metadata are optional.
"""

import errno
import re

from shardeck._core import Opened
from shardeck._files import Place
from shardeck._formats.parts import Part
from shardeck._formats.sizes import check_size, what_it_is


def read(place: Place, path: str) -> tuple[Part, list[Opened], str | None]:
    """The last is the tokenizer's name, if that is stated."""
    name = f"{path}.index"
    data, (tokenizer, width) = place.open(path), _stated(place, path)
    if not place.has(name):
        dtype = f'dtype="uint{8 * width}"' if width else "dtype"
        cause = (
            "the datatrove index is missing. Restore it, or if the tokens were written without "
            f'one, pass format="flat" and {dtype}'
        )
        raise FileNotFoundError(errno.ENOENT, cause, name)
    index = place.open(name, "datatrove index")
    count = int.from_bytes(index.read(max(index.size - 8, 0), index.size), "little")
    # No file has 2**56 tokens, but text makes such a number.
    if index.size % 8 or count >> 56:
        raise ValueError(
            f"{name} is truncated or foreign: its {index.size:,} bytes are not u64s that count "
            f"tokens{what_it_is(index)}"
        )
    width = width or (4 if data.size > 2 * count else 2)
    check_size(path, data, count * width, name)
    counts = (count, index.size // 8, index.size // 8)
    files = (data.size, data.checksum, index.size, index.checksum)
    return Part(path, "datatrove", f"uint{8 * width}", *counts, *files), [data, index], tokenizer


def stated_count(place: Place, metadata: str) -> int | None:
    """The tokens that a .ds.metadata counts, in its second line."""
    stated = re.match(rb".*\n([0-9]{1,20})\s", _start_of(place, metadata))
    return int(stated[1]) if stated else None


def _stated(place: Place, path: str) -> tuple[str | None, int | None]:
    """The tokenizer and a token's bytes. Sizes cannot tell uint16 from half of uint32's bytes."""
    first_line = _start_of(place, f"{path}.metadata").partition(b"\n")[0]
    stated = re.fullmatch(rb"(.*?)(?:\|([24]))?\s*", first_line)
    name, width = stated.groups() if stated else (b"", None)
    return name.decode(errors="replace") or None, int(width) if width else None


def _start_of(place: Place, metadata: str) -> bytes:
    return place.open(metadata, "metadata").head if place.is_file(metadata) else b""
