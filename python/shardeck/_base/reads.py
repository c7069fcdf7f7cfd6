"""The errors that Rust raises for storage."""


class ReadError(OSError):
    """Storage gave no bytes. It may give them later, so a loader keeps the batch."""


class FileMissing(ReadError, FileNotFoundError):
    pass


class ReadRefused(ReadError, PermissionError):
    pass


class StoreUnreachable(ReadError, ConnectionError):
    pass
