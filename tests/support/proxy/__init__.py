"""Delay, faults and counts between a client and an S3 server, from a process of its own."""

import json
import subprocess
import sys
import threading
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from .settings import Counts, Faults


class Proxy:
    def __init__(self, process):
        self._process, self._lock = process, threading.Lock()
        self.port = int(process.stdout.readline())

    def set(self, **faults):
        """Replaces all of the `Faults`, so `set()` mends everything."""
        self._call("set_faults", asdict(Faults(**faults)))

    @contextmanager
    def faults(self, **faults):
        self.set(**faults)
        try:
            yield
        finally:
            self.set()

    def add_tls(self, authority_file):
        """One more endpoint. It writes the certificate of the authority that signed its own."""
        return f"https://127.0.0.1:{self._call('add_tls', str(authority_file))}"

    def counts(self):
        return Counts(**self._call("read_counts"))

    def reset_counts(self):
        self._call("reset_counts")

    def serve(self, bucket, folder):
        """Answers for `bucket` from `folder` without the server, or with it again if None."""
        self._call("serve", bucket, folder and str(folder))

    def _call(self, *command):
        with self._lock:
            print(json.dumps(command), file=self._process.stdin, flush=True)
            return json.loads(self._process.stdout.readline())


@contextmanager
def running_proxy(server_port):
    command = [sys.executable, "-m", "support.proxy.process", str(server_port)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], text=True, **pipes) as process:
        try:
            yield Proxy(process)
        finally:
            process.kill()
