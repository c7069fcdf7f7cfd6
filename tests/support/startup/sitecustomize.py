"""Python runs this as each of a test's processes starts."""

import faulthandler
import gc
import multiprocessing
import os
import signal

# At the default of 700 objects, collecting garbage is a quarter of a framework's import.
gc.set_threshold(100_000)

if "MASTER_ADDR" in os.environ:
    # A gloo thread enters Python to drop a collective's tensors, after the collective has returned.
    # Before Python 3.11.10, a worker that is forked at that moment never starts.
    multiprocessing.set_start_method("forkserver")
    multiprocessing.set_forkserver_preload(["shardeck", "torch.utils.data"])
    faulthandler.register(signal.SIGUSR2)  # for `processes.finish`
