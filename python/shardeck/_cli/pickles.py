"""The plain data in a pickle or a `torch.save` file, read without torch and without its code."""

import pickle
import zipfile
from typing import IO, Any

MAX_BYTES = 2**28

_ZIP = b"PK\x03\x04"
# Protocols 2 and later name themselves. Earlier ones start with a dict, a list or a class.
_PICKLES = (b"\x80", b"(dp", b"(lp", b"}q", b"]q", b"ccopy_reg\n", b"ccollections\n")
# torch's format from before 1.6 is this, a version, facts about the machine, and then the object.
_LEGACY_MARK = 0x1950A86A20F9469CFC6C
_CUT_SHORT = "it ends too soon, as when a save or a copy is interrupted"


class Inert(dict[Any, Any]):
    """Stands for whatever a pickle names. It keeps that object's items and attributes as keys."""

    #: Whatever else the object was made from.
    parts: list[Any]

    def __new__(cls, *args: object, **kwargs: object) -> "Inert":
        inert = super().__new__(cls)
        inert.parts = list(args)
        return inert

    def __init__(self, *args: object, **kwargs: object) -> None: ...

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __call__(self, *args: object) -> "Inert":
        return Inert(*args)

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            self.update(state)
        else:
            self.parts.append(state)

    def append(self, item: object) -> None:
        self.parts.append(item)


class _PlainDataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode"):  # how protocol 2 spells bytes
            return lambda text, _: text.encode("latin-1", "replace")
        return Inert

    def persistent_load(self, pid: object) -> Any:
        """A tensor's storage, which is never read; or, in the legacy format, a module's class."""
        return Inert


def is_one(head: bytes) -> bool:
    return head.startswith((_ZIP, *_PICKLES))


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(f"{size:,} bytes is too large for a saved state")


def load(file: IO[bytes]) -> Any:
    is_archive, size = file.read(len(_ZIP)) == _ZIP, file.seek(0, 2)
    file.seek(0)
    if is_archive:
        return _load_archive(file)
    if _LEGACY_MARK.to_bytes(10, "little") in file.read(32):
        skipped = 3
    else:
        skipped = 0
        check_size(size)
    file.seek(0)
    return [_next_pickle(file) for _ in range(skipped + 1)][-1]


def _load_archive(file: IO[bytes]) -> Any:
    try:
        archive = zipfile.ZipFile(file)
    except zipfile.BadZipFile:  # the list of contents comes last
        raise ValueError(_CUT_SHORT) from None
    for entry in archive.infolist():
        if entry.filename.endswith("data.pkl"):
            check_size(entry.file_size)
            with archive.open(entry) as data:
                return _next_pickle(data)
    raise ValueError("this archive was not written by torch.save")


def _next_pickle(file: IO[bytes]) -> Any:
    try:
        return _PlainDataUnpickler(file).load()
    except (EOFError, pickle.UnpicklingError) as error:
        is_short = isinstance(error, EOFError) or "truncated" in str(error)
        raise ValueError(_CUT_SHORT if is_short else f"it is damaged ({error})") from None
