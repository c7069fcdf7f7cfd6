"""Python runs this as each of a test's processes starts. It keeps a rank clear of two races.

A gloo thread drops a collective's tensors after the collective has returned, and enters Python to
do so. Neither race involves shardeck.
"""

import atexit
import faulthandler
import gc
import multiprocessing
import os
import signal
import time

# At the default of 700 objects, collecting garbage is a quarter of a framework's import.
gc.set_threshold(100_000)

if "MASTER_ADDR" in os.environ:
    # Before Python 3.11.10, a worker that is forked at that moment never starts.
    multiprocessing.set_start_method("forkserver")
    multiprocessing.set_forkserver_preload(["shardeck", "torch.utils.data"])
    # An interpreter that is shutting down aborts instead. Registered first, so this runs last.
    atexit.register(time.sleep, 0.5)
    faulthandler.register(signal.SIGUSR2)  # for `processes.finish`
