"""What a file is, if not bare tokens, judged from its first bytes and its size."""

import re
import struct
from itertools import pairwise
from typing import NamedTuple

#: How many bytes `identify` needs.
START = 1024


class Foreign(NamedTuple):
    kind: str
    cure: str

    def __str__(self) -> str:
        return f"{self.kind}. {self.cure}"


_AGAIN = "Download it again"
_CONVERT = "Read it with its maker's library, and pass the documents to Corpus.write"
_FROM_ARROW = "Load it, and use Corpus.from_arrow"
_LEAVE_OUT = "Leave it out, with a glob or a list"
_UNPACK = "Unpack it"

POINTER = Foreign("a Git LFS pointer", "Run `git lfs pull`")
WEB_PAGE = Foreign("a web page, as a failed download leaves", _AGAIN)
_EMPTY = Foreign("empty", "Write or download it again, or remove it")
_TEXT = Foreign("text or JSON", "Tokenize it, or if its bytes are the tokens, pass dtype='uint8'")
_CHUNK = Foreign("a litdata chunk or a Mosaic MDS shard", _CONVERT)
_SIGNATURES = {
    rb"version https://git-lfs": POINTER,
    rb"MMIDIDX\0\0": Foreign("a Megatron index", _LEAVE_OUT),
    rb"TNTIDX\0\0": Foreign("an old 'lazy' or 'cached' index of fairseq or Megatron", _CONVERT),
    rb"LITPKDS": Foreign("a litgpt packed dataset", _CONVERT),
    # llm.c's magic numbers are dates in 2024, and a version follows them.
    rb"(?:\x88\xd8|\xa1\xd9)\x34\x01": None,  # its token files
    rb"\x8a\xd8\x34\x01.\0\0\0": Foreign("an llm.c evaluation file", _LEAVE_OUT),
    rb".[\xd7-\xdb]\x34\x01[\0-\x0f]\0\0\0": Foreign("an llm.c model or tokenizer", _LEAVE_OUT),
    rb'.{4}\0{4}\{"[ -~]{8}': Foreign("a safetensors file", _CONVERT),
    rb"GGUF.\0\0\0": Foreign("a GGUF model", _LEAVE_OUT),
    rb"\x80[\x04\x05]\x95.{4}\0{4}|\x80\x02\x8a\nl\xfc\x9c": Foreign("a pickle", _CONVERT),
    rb"PAR1": Foreign("a Parquet file", _FROM_ARROW),
    rb"ARROW1": Foreign("an Arrow file", _FROM_ARROW),
    rb"\xff{4}": Foreign("an Arrow stream", _FROM_ARROW),
    rb"\x89HDF": Foreign("an HDF5 file", _CONVERT),
    rb"PK\x03\x04": Foreign("a zip archive or a torch checkpoint", _CONVERT),
    rb".{257}ustar[\0 ]": Foreign("a tar archive", _UNPACK),
    rb"\x1f\x8b\x08": Foreign("compressed with gzip", _UNPACK),
    rb"\x28\xb5\x2f\xfd": Foreign("compressed with zstd", _UNPACK),
    rb"\xfd7zXZ\0": Foreign("compressed with xz", _UNPACK),
    rb"BZh[1-9]1AY&SY": Foreign("compressed with bzip2", _UNPACK),
    rb"\x04\x22\x4d\x18[\x40-\x7f]": Foreign("compressed with lz4", _UNPACK),
}
_KINDS = list(_SIGNATURES.values())
_ANY_SIGNATURE = re.compile(b"|".join(b"(%s)" % each for each in _SIGNATURES), re.DOTALL)
_MARKUP = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype html|html|head|\?xml|error>)", re.IGNORECASE)
_LARGEST_PAGE = 1 << 20
_CONTROL = re.compile(rb"[\0-\x08\x0b\x0c\x0e-\x1f\x7f]")


def identify(start: bytes, size: int, width: int | None = None) -> Foreign | None:
    """`width` is the bytes in a token, if that is known. Text is good tokens of one byte."""
    if not size:
        return _EMPTY
    if signature := _ANY_SIGNATURE.match(start):
        return _KINDS[(signature.lastindex or 0) - 1]
    if size < _LARGEST_PAGE and _MARKUP.match(start):
        return WEB_PAGE
    if width != 1 and _is_text(start):
        return _TEXT
    return _CHUNK if _is_chunk(start, size) else None


def _is_text(start: bytes) -> bool:
    # A few tokens, a run of neighbours or a repeated one can be printable by chance.
    if len(start) < 12 or _CONTROL.search(start) or len(set(start[1::2])) < 5:
        return False
    try:
        start.decode()
    except UnicodeDecodeError as error:
        return error.start > START - 4  # the last character may have been cut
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
