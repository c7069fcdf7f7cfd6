"""Real processes on 127.0.0.1, always with a time limit."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

TESTS = Path(__file__).parent.parent
ROOT = TESTS.parent
QUIET = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "PYTHONUNBUFFERED": "1"}


def environment(**extra):
    folders = [extra.pop("path", ""), TESTS, TESTS / "support/startup", os.getenv("PYTHONPATH")]
    path = os.pathsep.join(map(str, filter(None, folders)))
    loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    return os.environ | QUIET | loopback | {"PYTHONPATH": path} | extra


def python(*arguments, timeout=300, cwd=None, **extra):
    """Runs Python to its end, and returns what it printed."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, env=environment(**extra), capture_output=True, text=True, timeout=timeout, cwd=cwd
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def free_port():
    """A port left in TIME_WAIT: a server may take it, but the system gives it to nobody else."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = server.getsockname()
        with socket.create_connection(address):
            server.accept()[0].close()
    return str(address[1])


def kill(process):
    """As the loss of a machine would: the process and all that it started, at once."""
    if process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            parent = psutil.Process(process.pid)
            for victim in (parent, *parent.children(recursive=True)):
                with suppress(psutil.NoSuchProcess):
                    victim.kill()
    process.wait()


@contextmanager
def job(world_size, arguments, folder, **extra):
    """Starts one process a rank, as torchrun does, logging to `folder`. None outlives the block."""
    size = str(world_size)
    shared = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": free_port(),
        "WORLD_SIZE": size,
        "LOCAL_WORLD_SIZE": size,
    }
    ranks = []
    try:
        for rank in map(str, range(world_size)):
            with open(folder / f"rank{rank}.log", "w") as log:
                env = environment(**shared, **extra, RANK=rank, LOCAL_RANK=rank)
                command = [sys.executable, *map(str, arguments)]
                ranks.append(subprocess.Popen(command, env=env, cwd=folder, stdout=log, stderr=log))
        yield ranks
    finally:
        for process in ranks:
            kill(process)


def wait(ranks, timeout=500):
    """Whether all succeeded. It returns at the first failure."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        codes = [process.poll() for process in ranks]
        if any(codes) or None not in codes:
            return not any(codes)
        time.sleep(0.05)
    return False


def finish(ranks):
    """As `wait`; but after a failure, each rank that still runs logs where it is."""
    if wait(ranks):
        return True
    for process in ranks:
        process.send_signal(signal.SIGUSR2)
    time.sleep(1)
    return False


def logs(folder):
    return "\n".join(
        f"{log.name}:\n{log.read_text()[-8000:]}" for log in sorted(folder.glob("rank*.log"))
    )


def run_job(world_size, arguments, folder, **extra):
    with job(world_size, arguments, folder, **extra) as ranks:
        assert finish(ranks), logs(folder)
    return (folder / "rank0.log").read_text()
