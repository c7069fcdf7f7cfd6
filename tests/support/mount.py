"""A folder as a network mount shows it: read-only, slow, and perhaps failing. It needs FUSE."""

import errno
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

_THREADS = 128
_STATUS = ("st_mode", "st_ino", "st_nlink", "st_size", "st_uid", "st_gid")


class NoFuse(RuntimeError):
    pass


@contextmanager
def slow_mount(folder, delay=0.002, failures=None):
    """Gives the mount's path. Each mount starts with nothing cached.

    `failures` is a file that says what share of the calls fail. With it, nothing is ever cached,
    and a descriptor that has failed fails for good.
    """
    with tempfile.TemporaryDirectory() as point, tempfile.TemporaryFile("w+") as log:
        command = [sys.executable, __file__, str(folder), point, str(delay), str(failures or "")]
        server = subprocess.Popen(command, stderr=log)
        try:
            deadline = time.monotonic() + 20
            while not os.path.ismount(point):
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise NoFuse(f"FUSE could not mount a folder: {log.read()[-300:]}")
                time.sleep(0.02)
            yield point
        finally:
            server.terminate()  # libfuse then unmounts
            server.wait()


def _fields(status):
    return {name: getattr(status, name) for name in _STATUS} | {"st_mtime": status.st_mtime_ns}


class _Passthrough:
    use_ns = True

    def __init__(self, folder, delay, failures):
        self._folder, self._delay, self._failures = folder, delay, failures
        self._random, self._stale = random.Random(0), set()

    def _arrive(self, path, handle=None):
        time.sleep(self._delay)
        share = float(Path(self._failures).read_text() or 0) if self._failures else 0
        if handle in self._stale:
            raise OSError(errno.ESTALE, "stale")
        if path != "/" and self._random.random() < share:
            number = self._random.choice([errno.EIO, errno.ESTALE, errno.ETIMEDOUT])
            if number == errno.ESTALE and handle is not None:
                self._stale.add(handle)
            raise OSError(number, "on purpose")

    def init_with_config(self, connection, config):
        # By default the kernel sends only 12 reads at once.
        connection.max_background = connection.congestion_threshold = _THREADS

    def getattr(self, path, handle=None):
        self._arrive(path)
        return _fields(os.stat(self._folder + path))

    def readdir(self, path, handle):
        self._arrive(path)
        entries = os.scandir(self._folder + path)
        return [".", "..", *((each.name, _fields(each.stat()), 0) for each in entries)]

    def open(self, path, flags):
        self._arrive(path)
        return os.open(self._folder + path, os.O_RDONLY)

    def read(self, path, size, offset, handle):
        self._arrive(path, handle)
        return os.pread(handle, size, offset)

    def release(self, path, handle):
        self._stale.discard(handle)
        os.close(handle)
        return 0


if __name__ == "__main__":
    from mfusepy import FUSE

    folder, point, delay, failures = sys.argv[1:]
    options = {"foreground": True, "ro": True, "use_ino": True, "max_threads": _THREADS}
    # Without kernel_cache, each opening of a file would drop its pages.
    uncached = {"direct_io": True, "attr_timeout": 0, "entry_timeout": 0}
    options |= uncached if failures else {"kernel_cache": True}
    FUSE(_Passthrough(folder, float(delay), failures), point, **options)
