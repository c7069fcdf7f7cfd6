"""A walk over a pickle before it is loaded, since the loader allocates whatever sizes it claims."""

import pickle
import pickletools

# The bytes in which each kind of counted argument states its length.
_COUNT_WIDTHS = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
_WIDTHS = {ord(op.code): op.arg.n if op.arg else 0 for op in pickletools.opcodes}
_STOP, _FRAME, _PUT, _LONG_PUT = pickle.STOP + pickle.FRAME + pickle.PUT + pickle.LONG_BINPUT
_TWO_LINES = pickle.GLOBAL + pickle.INST
# The length of each instruction that needs no check, and 0 for the others.
_STRIDES = [
    max(_WIDTHS.get(code, -1) + 1, 0) * (code not in (_STOP, _FRAME, _LONG_PUT))
    for code in range(256)
]


def end_of(data: bytes) -> int:
    """Where the pickle ends. It raises EOFError if that is past the data."""
    at, size = 0, len(data)
    while at < size:
        code = data[at]
        if stride := _STRIDES[code]:
            at += stride
        elif code == _STOP:
            return at + 1
        else:
            at = _after_argument(data, code, at + 1)
    raise EOFError


def _after_argument(data: bytes, code: int, at: int) -> int:
    if (width := _WIDTHS.get(code)) is None:
        raise pickle.UnpicklingError(f"byte {at - 1:,} is no instruction")
    if width == pickletools.UP_TO_NEWLINE:
        end = _after_line(data, _after_line(data, at) if code in _TWO_LINES else at)
        if code == _PUT:
            _check_memo(int(data[at:end]), at)
        return end
    end = at + _COUNT_WIDTHS.get(width, width)
    number = int.from_bytes(data[at:end], "little")
    if code == _LONG_PUT:
        _check_memo(number, at)
        return end
    if end + number > len(data):
        raise EOFError
    return end if code == _FRAME else end + number


def _after_line(data: bytes, at: int) -> int:
    if (end := data.find(b"\n", at)) < 0:
        raise EOFError
    return end + 1


def _check_memo(number: int, at: int) -> None:
    # Objects are numbered as they come, and each takes a byte at least.
    if number > at:
        raise pickle.UnpicklingError(f"it numbers an object {number:,} after only {at:,} bytes")
