"""datatrove's and nanotron's NAME.ds.

The .ds is bare uint16 or uint32. The .ds.index is where each document ends, in tokens (u64). The
.ds.loss, a byte a token, and the .ds.metadata are optional.
"""

import errno
import re

from shardeck._files import Place
from shardeck._formats.foreign import check_size, what_it_is
from shardeck._formats.parts import Part, TokenFile


def read(file: TokenFile) -> Part | None:
    if not (file.format or file.path.endswith(".ds")):
        return None
    place, path, data, name = file.place, file.path, file.data, f"{file.path}.index"
    # The tokenizer and a token's bytes. Sizes cannot tell uint16 from half of uint32's bytes.
    first_line = _start_of(place, f"{path}.metadata").partition(b"\n")[0]
    stated = re.fullmatch(rb"(.*?)(?:\|([24]))?\s*", first_line)
    tokenizer, digit = stated.groups() if stated else (b"", None)
    file.tokenizer, width = tokenizer.decode(errors="replace"), int(digit or 0)
    if not place.has(name):
        dtype = f'dtype="uint{8 * width}"' if width else "dtype"
        cause = (
            "the datatrove index is missing. Restore it, or if the tokens were written without "
            f'one, pass format="flat" and {dtype}'
        )
        raise FileNotFoundError(errno.ENOENT, cause, name)
    index = file.index = place.open(name, "datatrove index")
    count = int.from_bytes(index.read(max(index.size - 8, 0), index.size), "little")
    # No file has 2**56 tokens, but text makes such a number.
    if index.size % 8 or count >> 56:
        raise ValueError(
            f"{name} is truncated or foreign: its {index.size:,} bytes are not u64s that count "
            f"tokens{what_it_is(index)}"
        )
    width = width or (4 if data.size > 2 * count else 2)
    check_size(path, data, count * width, name)
    return Part(path, "datatrove", f"uint{8 * width}", count, index.size // 8, index.size // 8)


def stated_count(place: Place, metadata: str) -> int | None:
    """The tokens that a .ds.metadata counts, in its second line."""
    stated = re.match(rb".*\n([0-9]{1,20})\s", _start_of(place, metadata))
    return int(stated[1]) if stated else None


def _start_of(place: Place, metadata: str) -> bytes:
    return place.open(metadata, "metadata").head if place.is_file(metadata) else b""
