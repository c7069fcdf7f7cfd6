"""The plain data in a pickle or a `torch.save` file, read without torch and without its code."""

import io
import pickletools
import zipfile
from collections.abc import Callable, Iterator
from pickle import Unpickler, UnpicklingError
from typing import IO, Any, ClassVar

MAX_BYTES = 2**28
# What any file may unpack or copy, and how many times its own size a larger one may.
_ALLOWANCE, _MOST_GROWTH = 2**18, 32

_ZIP = b"PK\x03\x04"
# Protocols 2 and later name themselves. Earlier ones start with a dict, a list or a class.
_PICKLES = (b"\x80", b"(dp", b"(lp", b"}q", b"]q", b"ccopy_reg\n", b"ccollections\n")
# torch's format from before 1.6 starts with a pickle of this number.
_LEGACY_MARK = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
_CUT_SHORT = "it ends too soon, as when a save or a copy is interrupted"


class Inert(dict[Any, Any]):
    """Stands for whatever a pickle names. It keeps that object's items and attributes as keys."""

    #: Whatever else the object was made from.
    parts: list[Any]
    #: Is told how many items are about to be copied.
    copying: ClassVar[Callable[[int], None]]

    def __new__(cls, *args: object, **kwargs: object) -> "Inert":
        cls.copying(len(args))
        inert = super().__new__(cls)
        inert.parts = list(args)
        return inert

    def __init__(self, *args: object, **kwargs: object) -> None: ...

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __call__(self, *args: object) -> "Inert":
        return type(self)(*args)

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            type(self).copying(len(state))
            self.update(state)
        else:
            self.parts.append(state)

    def append(self, item: object) -> None:
        self.parts.append(item)


class _PlainDataUnpickler(Unpickler):
    def __init__(self, data: bytes) -> None:
        super().__init__(io.BytesIO(data))
        # A few bytes can ask for a copy of any earlier object, so copies are counted.
        self._copies_left = _ALLOWANCE + len(data)
        self._inert = type("Inert", (Inert,), {"copying": self._copying})

    def _copying(self, items: int) -> None:
        self._copies_left -= items
        if self._copies_left < 0:
            raise UnpicklingError("it copies far more than it holds")

    def _bytes(self, text: str, encoding: object) -> bytes:
        self._copying(len(text))
        return text.encode("latin-1", "replace")

    def find_class(self, module: str, name: str) -> Any:
        # The first is how protocol 2 spells bytes.
        return self._bytes if (module, name) == ("_codecs", "encode") else self._inert

    def persistent_load(self, pid: object) -> Any:
        """A tensor's storage, which is never read."""
        return self._inert


def is_one(head: bytes) -> bool:
    return head.startswith((_ZIP, *_PICKLES))


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(f"{size:,} bytes is too large for a saved state")


def load(file: IO[bytes]) -> Any:
    is_archive, size = file.read(len(_ZIP)) == _ZIP, file.seek(0, 2)
    file.seek(0)
    if is_archive:
        return _load_archive(file, size)
    if _LEGACY_MARK in file.read(32):
        raise ValueError(
            "it has torch's format from before 1.6: load it with torch, and save it again without "
            "_use_new_zipfile_serialization=False"
        )
    check_size(size)
    file.seek(0)
    return _unpickle(file.read())


def _load_archive(file: IO[bytes], size: int) -> Any:
    try:
        archive = zipfile.ZipFile(file)
    except zipfile.BadZipFile:  # the list of contents comes last
        raise ValueError(_CUT_SHORT) from None
    for entry in archive.infolist():
        if entry.filename.endswith("data.pkl"):
            check_size(entry.file_size)
            if entry.file_size > _ALLOWANCE + _MOST_GROWTH * size:
                raise ValueError(
                    f"its {size:,} bytes unpack to {entry.file_size:,}, and torch.save does not "
                    "compress: pass the file that it wrote"
                )
            if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                break  # torch reads no other, and zipfile would unpack it without a bound
            with archive.open(entry) as data:
                return _unpickle(data.read(entry.file_size))
    raise ValueError("this archive was not written by torch.save")


def _unpickle(data: bytes) -> Any:
    try:
        return _PlainDataUnpickler(data[: _checked_end(data)]).load()
    except (EOFError, UnpicklingError) as error:
        is_short = isinstance(error, EOFError) or "truncated" in str(error)
        raise ValueError(_CUT_SHORT if is_short else f"it is damaged ({error})") from None


def _checked_end(data: bytes) -> int:
    """Walks the pickle before it is loaded, since the loader allocates whatever sizes it claims."""
    file = io.BytesIO(data)
    instructions: Iterator[tuple[pickletools.OpcodeInfo, Any, Any]] = pickletools.genops(file)
    try:
        for opcode, value, at in instructions:
            # Objects are numbered as they come, and each takes a byte at least.
            if opcode.name in ("PUT", "LONG_BINPUT") and value > at + 1:
                raise UnpicklingError(f"it numbers an object {value:,} after only {at + 1:,} bytes")
            if opcode.name == "FRAME" and file.tell() + value > len(data):
                raise EOFError
    except ValueError as error:  # an argument that claims too much is read to the end
        raise EOFError if file.tell() == len(data) else UnpicklingError(str(error)[:200]) from None
    return file.tell()
