"""datatrove's and nanotron's NAME.ds.

The .ds is bare uint16 or uint32. The .ds.index is where each document ends, in tokens (u64). The
.ds.loss, a byte a token, and the .ds.metadata are optional.
"""

import errno
import os
import re

from shardeck._corpus.mapping import check_size, mapped, what_it_is
from shardeck._corpus.parts import Part


def read(path: str) -> Part:
    name = f"{path}.index"
    data = mapped(path)
    if not os.path.exists(name):
        dtype = f'dtype="uint{8 * width}"' if (width := _stated_width(path)) else "dtype"
        cause = (
            "the datatrove index is missing. Restore it, or if the tokens were written without "
            f'one, pass format="flat" and {dtype}'
        )
        raise FileNotFoundError(errno.ENOENT, cause, name)
    index = mapped(name, "datatrove index")
    # No file has 2**56 tokens, but text makes such a number.
    if index.size % 8 or (index.size and index[-1]):
        raise ValueError(
            f"{name} is truncated or foreign: its {index.size:,} bytes are not u64s that count "
            f"tokens{what_it_is(index)}"
        )
    ends = index.view("<u8")
    count = int(ends[-1]) if ends.size else 0
    width = _stated_width(path) or (4 if data.size > 2 * count else 2)
    check_size(path, data, count * width, name)
    loss = None
    if os.path.lexists(loss_path := f"{path}.loss"):
        loss = mapped(loss_path, "loss mask")
        check_size(loss_path, loss, count, name)
    tokens = data.view(f"<u{width}")
    return Part("datatrove", name, tokens, indexed=True, pieces=ends.size, ends=ends, loss=loss)


def stated_count(metadata: str) -> int | None:
    """The tokens that a .ds.metadata counts, in its second line."""
    if not os.path.isfile(metadata):
        return None
    with open(metadata, "rb") as file:
        stated = re.match(rb".*\n([0-9]{1,20})\s", file.read(4096))
    return int(stated[1]) if stated else None


def _stated_width(path: str) -> int | None:
    """Sizes alone cannot tell uint16 from uint32 that has lost half its bytes."""
    if not os.path.isfile(metadata := f"{path}.metadata"):
        return None
    with open(metadata, "rb") as file:
        stated = re.search(rb"\|([24])\s*$", file.readline(4096))
    return int(stated[1]) if stated else None
