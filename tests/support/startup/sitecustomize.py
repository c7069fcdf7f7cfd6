"""Python runs this as each of a test's processes starts."""

import atexit
import faulthandler
import gc
import multiprocessing
import os
import signal

# At the default of 700 objects, collecting garbage is a quarter of a framework's import.
gc.set_threshold(100_000)


def refuse_gloo_threads():
    """One that outlives the script aborts Python's exit now and then. This fails every time."""
    from support.threads import gloo_threads

    if gloo_threads():
        gc.collect()
    if gloo_threads():
        os.write(2, b"gloo's threads still run: see 'A hang or an abort' in docs/errors.md\n")
        os._exit(1)


if "MASTER_ADDR" in os.environ:
    # A gloo thread enters Python to drop a collective's tensors, after the collective has returned.
    # Before Python 3.11.10, a worker that is forked at that moment never starts.
    multiprocessing.set_start_method("forkserver")
    multiprocessing.set_forkserver_preload(["shardeck", "torch.utils.data"])
    atexit.register(refuse_gloo_threads)  # Registered first, so it runs last.
    faulthandler.register(signal.SIGUSR2)  # for `processes.finish`
