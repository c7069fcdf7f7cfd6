"""A folder as a network mount shows it: read-only, and slow at every call. It needs FUSE."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager

_THREADS = 128
_STATUS = ("st_mode", "st_ino", "st_nlink", "st_size", "st_uid", "st_gid")


class NoFuse(RuntimeError):
    pass


@contextmanager
def slow_mount(folder, delay=0.002):
    """Gives the mount's path. Each mount starts with nothing cached."""
    with tempfile.TemporaryDirectory() as point, tempfile.TemporaryFile("w+") as log:
        command = [sys.executable, __file__, str(folder), point, str(delay)]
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


class _Passthrough:
    use_ns = True

    def __init__(self, folder, delay):
        self._folder, self._delay = folder, delay

    def init_with_config(self, connection, config):
        # By default the kernel sends only 12 reads at once.
        connection.max_background = connection.congestion_threshold = _THREADS

    def getattr(self, path, handle=None):
        time.sleep(self._delay)
        status = os.stat(self._folder + path)
        return {name: getattr(status, name) for name in _STATUS} | {"st_mtime": status.st_mtime_ns}

    def readdir(self, path, handle):
        time.sleep(self._delay)
        return [".", "..", *os.listdir(self._folder + path)]

    def open(self, path, flags):
        time.sleep(self._delay)
        return os.open(self._folder + path, os.O_RDONLY)

    def read(self, path, size, offset, handle):
        time.sleep(self._delay)
        return os.pread(handle, size, offset)

    def release(self, path, handle):
        os.close(handle)
        return 0


if __name__ == "__main__":
    from mfusepy import FUSE

    folder, point, delay = sys.argv[1:]
    options = {"foreground": True, "ro": True, "use_ino": True, "max_threads": _THREADS}
    # Without kernel_cache, each opening of a file would drop its pages.
    FUSE(_Passthrough(folder, float(delay)), point, kernel_cache=True, **options)
