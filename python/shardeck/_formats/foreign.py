"""What a file is, if not the tokens that it is taken for: by its first bytes, or by a sample."""

import re
import struct
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardeck._core import Opened

# How many bytes are judged.
_START = 1024
# Above every vocabulary, and above Unicode's code points.
TOKEN_LIMIT = 1 << 21
_RUNS, _RUN_BYTES = 4, 1024
# Each type that narrower tokens may be pieces of, and what its own tokens would stay under.
_WIDER = {"int64": 1 << 20, "uint32": 1 << 20, "uint16": 1 << 12}
# Chance, or a few special values such as -100, must not raise an alarm.
_LEAST_REPEATS, _LEAST_STRAYS = 16, 4

_CONVERT = "Read it with its maker's library, and pass the documents to Corpus.write"
_FROM_ARROW = "Load it, and use Corpus.from_arrow"
_LEAVE_OUT = "Leave it out, with a glob or a list"

POINTER = "a Git LFS pointer. Run `git lfs pull`"
WEB_PAGE = "a web page, as a failed download leaves. Download it again"
_SIGNATURES = {
    rb"version https://git-lfs": POINTER,
    rb"MMIDIDX\0\0": f"a Megatron index. {_LEAVE_OUT}",
    rb"TNTIDX\0\0": f"an old 'lazy' or 'cached' index of fairseq or Megatron. {_CONVERT}",
    rb"LITPKDS": f"a litgpt packed dataset. {_CONVERT}",
    # llm.c's magic numbers are dates in 2024, and a version follows them.
    rb"(?:\x88\xd8|\xa1\xd9)\x34\x01": None,  # its token files
    rb"\x8a\xd8\x34\x01.\0\0\0": f"an llm.c evaluation file. {_LEAVE_OUT}",
    rb".[\xd7-\xdb]\x34\x01[\0-\x0f]\0\0\0": f"an llm.c model or tokenizer. {_LEAVE_OUT}",
    rb'.{4}\0{4}\{"[ -~]{8}': f"a safetensors file. {_CONVERT}",
    rb"GGUF.\0\0\0": f"a GGUF model. {_LEAVE_OUT}",
    rb"\x80[\x04\x05]\x95.{4}\0{4}|\x80\x02\x8a\nl\xfc\x9c": f"a pickle. {_CONVERT}",
    rb"PAR1": f"a Parquet file. {_FROM_ARROW}",
    rb"ARROW1": f"an Arrow file. {_FROM_ARROW}",
    rb"\xff{4}": f"an Arrow stream. {_FROM_ARROW}",
    rb"\x89HDF": f"an HDF5 file. {_CONVERT}",
    rb"PK\x03\x04": f"a zip archive or a torch checkpoint. {_CONVERT}",
    rb".{257}ustar[\0 ]": "a tar archive. Unpack it, or if it is a shard, open it with Records",
    rb"\x1f\x8b\x08": "compressed with gzip. Unpack it",
    rb"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it",
    rb"\xfd7zXZ\0": "compressed with xz. Unpack it",
    rb"BZh[1-9]1AY&SY": "compressed with bzip2. Unpack it",
    rb"\x04\x22\x4d\x18[\x40-\x7f]": "compressed with lz4. Unpack it",
}
_KINDS = list(_SIGNATURES.values())
_ANY_SIGNATURE = re.compile(b"|".join(b"(%s)" % each for each in _SIGNATURES), re.DOTALL)
_MARKUP = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype html|html|head|\?xml|error>)", re.IGNORECASE)
_LARGEST_PAGE = 1 << 20
_CONTROL = re.compile(rb"[\0-\x08\x0b\x0c\x0e-\x1f\x7f]")


def identify(file: Opened, width: int | None) -> str | None:
    """With the cure. `width` is a token's bytes, if known. Text is good tokens of one byte."""
    start = file.head[:_START]
    if not file.size:
        return "empty. Write or download it again, or remove it"
    if signature := _ANY_SIGNATURE.match(start):
        return _KINDS[(signature.lastindex or 0) - 1]
    if file.size < _LARGEST_PAGE and _MARKUP.match(start):
        return WEB_PAGE
    if width != 1 and _is_text(start):
        return "text or JSON. Tokenize it, or if its bytes are the tokens, pass dtype='uint8'"
    is_chunk = _is_chunk(start, file.size)
    return f"a litdata chunk or a Mosaic MDS shard. {_CONVERT}" if is_chunk else None


def what_it_is(file: Opened) -> str:
    """A sentence to end an error about a file, if the file is something else altogether."""
    kind = identify(file, width=1)
    return f". It is {kind}" if kind and not file.head.startswith(b"MMIDIDX") else ""


def as_a_shard(kind: str) -> str:
    """What `identify` has said, with a cure that suits a shard."""
    if "compressed" in kind:
        return f"{kind}, since a record cannot be read from the middle of such a file"
    return kind.partition(". ")[0] if kind.endswith((_CONVERT, _FROM_ARROW, "Records")) else kind


def check_size(path: str, file: Opened, expected: int, authority: str) -> None:
    if file.size != expected:
        fault = "truncated" if file.size < expected else "too long"
        raise ValueError(
            f"{path} is {fault} or does not match {authority}: it has {file.size:,} bytes, "
            f"where {expected:,} are expected{what_it_is(file)}"
        )


def _is_text(start: bytes) -> bool:
    # A few tokens, a run of neighbours or a repeated one can be printable by chance.
    if len(start) < 12 or _CONTROL.search(start) or len(set(start[1::2])) < 5:
        return False
    try:
        start.decode()
    except UnicodeDecodeError as error:
        return error.start > _START - 4  # the last character may have been cut
    return True


def _is_chunk(start: bytes, size: int) -> bool:
    """Both begin with a count of items, where each one starts, and the file's size, as u32s."""
    if len(start) < 12:
        return False
    count, first, second = struct.unpack_from("<III", start)
    if not (count and 4 * (count + 2) <= first < second <= size):
        return False
    # Only MDS has something before the first item: its settings, as JSON.
    if first > (table := 4 * (count + 2)) and start[table : table + 2] not in (b'{"', b""):
        return False
    offsets = struct.unpack_from(f"<{min(count + 1, len(start) // 4 - 1)}I", start, 4)
    ends_well = offsets[-1] == size if len(offsets) > count else offsets[-1] < size
    return ends_well and all(before < after for before, after in pairwise(offsets))


def sample(read: Callable[[int, int], bytes], size: int, dtype: str) -> NDArray[Any]:
    """A few runs from the start to the end of so many bytes, each of whole 8-byte words."""
    size = size // 8 * 8
    if size <= _RUNS * _RUN_BYTES:
        return np.frombuffer(read(0, size), dtype)
    starts = [(size - _RUN_BYTES) * run // (_RUNS - 1) // 8 * 8 for run in range(_RUNS)]
    return np.frombuffer(b"".join(read(start, start + _RUN_BYTES) for start in starts), dtype)


def misreading(tokens: NDArray[Any]) -> str | None:
    """What no tokenizer would have written in this sample, and the cure."""
    if tokens.size < 4:
        return None
    if _is_mask(tokens):
        return "every byte is 0 or 1, as in a mask. Leave it out, with a glob or a list"
    for name, limit in _WIDER.items():
        if _are_pieces(tokens, np.dtype(name).itemsize, limit):
            shown = ", ".join(map(str, tokens[:4].tolist()))
            return f"its tokens, {shown} and so on, look like pieces of wider ones. Try {name!r}"
    wide = tokens.astype(np.int64)
    strays = np.unique(wide[(wide < 0) | (wide >= TOKEN_LIMIT)])
    if strays.size >= _LEAST_STRAYS:
        other = {1: "uint8", 2: "uint16", 4: "uint16", 8: "uint32"}[tokens.itemsize]
        return f"it has tokens such as {strays[-1]:,}, which no vocabulary has. Try {other!r}"
    return None


def _is_mask(tokens: NDArray[Any]) -> bool:
    if tokens.view(np.uint8).max() > 1:
        return False
    # Read as wider tokens, a mask has runs such as 257. A padding token alone would have no 0.
    run = int.from_bytes(b"\1" * tokens.itemsize, "little")
    return bool(run > 1 and (tokens == run).sum() >= _LEAST_REPEATS and (tokens == 0).any())


def _are_pieces(tokens: NDArray[Any], width: int, limit: int) -> bool:
    """Whether each group's last token is always small, where its first is often larger."""
    if width <= tokens.itemsize or tokens.view(f"<u{width}").max() >= limit:
        return False
    groups = tokens.view(f"<u{tokens.itemsize}").reshape(-1, width // tokens.itemsize)
    larger = np.count_nonzero(groups[:, 0] > groups[:, -1].max())
    return bool(larger >= max(_LEAST_REPEATS, np.count_nonzero(groups[:, 0]) / 4))
