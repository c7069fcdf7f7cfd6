"""llm.c's NAME.bin, whose header is 256 int32s: the magic, the version, the tokens, and zeros."""

import struct

from shardeck._formats.foreign import check_size
from shardeck._formats.parts import Part, TokenFile

_HEADER = 1024
# A token's bytes, for each magic and version.
_WIDTHS = {(20240520, 1): 2, (20240801, 7): 4}
_MAGICS = tuple(struct.pack("<i", magic) for magic, _ in _WIDTHS)


def read(file: TokenFile) -> Part | None:
    path, data = file.path, file.data
    if not data.head.startswith(_MAGICS):
        return None
    if data.size < _HEADER:
        raise ValueError(f"{path} is truncated: its {data.size} bytes are less than a header")
    magic, version, count = struct.unpack("<iiI", data.head[:12])
    if not (width := _WIDTHS.get((magic, version))):
        raise ValueError(f"{path} has the unknown version {version} of llm.c's format {magic}")
    check_size(path, data, _HEADER + count * width, "its own header")
    return Part(path, "llm.c", f"uint{8 * width}", count)
