"""Python runs this as each of a test's ranks starts, to keep it clear of two races in torch.

A gloo thread drops a collective's tensors after the collective has returned, and enters Python to
do so. Neither race involves shardeck.
"""

import atexit
import faulthandler
import multiprocessing
import os
import signal
import time

if "MASTER_ADDR" in os.environ:
    # Before Python 3.11.10, a worker that is forked at that moment never starts.
    multiprocessing.set_start_method("forkserver")
    multiprocessing.set_forkserver_preload(["shardeck", "torch.utils.data"])
    # An interpreter that is shutting down aborts instead. Registered first, so this runs last.
    atexit.register(time.sleep, 0.5)
    faulthandler.register(signal.SIGUSR2)  # for `processes.finish`
