"""A trial runs in a process of its own, forked from one that has imported every library.

So no import is timed, no trial finds another's connections or caches, and none can hang the rest.
"""

import atexit
import gc
import multiprocessing
import os
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil
import torch

from benches.harness import drain
from tests.support import loopback

TIME_LIMIT = 90
_IMPORTED = (
    "benches.records_readers",  # first, since it says where Mosaic is
    "shardeck._torch",
    "webdataset",
    "wids",
    "streaming",
    "litdata",
    "megatron.energon",
    # These would be imported at their first use.
    "boto3.s3.transfer",
    "obstore",
    "multistorageclient.providers.s3",
    "PIL.JpegImagePlugin",
    "torch._dynamo",
)
_CONTEXT = multiprocessing.get_context("forkserver")


class Failed(Exception):
    pass


def prepare() -> None:
    """Before any library is imported: none may reach beyond this machine."""
    loopback.confine()
    os.environ |= {"LITDATA_DISABLE_VERSION_CHECK": "1", "HF_HUB_OFFLINE": "1"}
    os.environ.pop("S3_ENDPOINT_URL", None)  # Mosaic would prefer it to AWS's own variable
    _CONTEXT.set_forkserver_preload(list(_IMPORTED))


@contextmanager
def trial(job: Callable[[str], Any], limit: float = TIME_LIMIT) -> Iterator[Any]:
    """What `job` returns for an empty folder. Its process lives until the block ends."""
    here, there = _CONTEXT.Pipe()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch, here:
        process = _CONTEXT.Process(target=_run, args=(job, scratch, dict(os.environ), there))
        with there:
            process.start()
        try:
            if not here.poll(limit):
                raise Failed(f"it took over {limit:g} s")
            try:
                error, result = here.recv()
            except EOFError:
                raise Failed(Path(scratch, "log").read_text()[-1000:] or "it died") from None
            if error:
                raise Failed(error)
            yield result
        finally:
            here.close()
            _end(process)


def result(job: Callable[[str], Any], limit: float = TIME_LIMIT) -> Any:
    with trial(job, limit) as found:
        return found


def _run(
    job: Callable[[str], Any], scratch: str, settings: dict[str, str], out: Connection
) -> None:
    os.environ |= settings | {"TMPDIR": scratch}
    tempfile.tempdir = scratch
    with open(f"{scratch}/log", "w") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    os.mkdir(empty := f"{scratch}/empty")
    atexit._clear()  # noqa: SLF001 (those so far are the parent's)
    torch.set_num_threads(1)
    drain(torch.utils.data.DataLoader(range(2)))  # torch's first loop sets much up
    gc.freeze()  # or each library's collections would walk the modules of all the others
    try:
        out.send((None, job(empty)))
    except Exception:
        out.send((traceback.format_exc(), None))
    out.poll(None)
    atexit._run_exitfuncs()  # noqa: SLF001 (Mosaic frees its shared memory there)
    os._exit(0)  # without waiting for threads that still download


def _end(process: Any) -> None:
    """With any curl that it has started, which would go on fetching during the next trial."""
    try:
        started = psutil.Process(process.pid).children(recursive=True)
    except psutil.NoSuchProcess:
        started = []
    process.join(3)
    process.kill()
    for child in psutil.wait_procs(started, 0)[1]:
        child.kill()
    process.join()
