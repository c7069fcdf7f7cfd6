"""Reads a mixture under every fault at once, and checks each batch and what the readers hold.

The bucket's keys expire, and its answers are refused, cut, slow or error pages. Its server is
killed and started again. The mount gives EIO, ESTALE and ETIMEDOUT. `make soak` runs this.
"""

import argparse
import os
import random
import statistics
import tempfile
import threading
import time
from itertools import chain, repeat
from pathlib import Path

import psutil
import torch
from support import identity, stored
from support.mount import slow_mount
from support.proxy.settings import DRAWN
from support.store import running_store

from shardeck import Corpus, DataLoader, MixtureSampler, Sequences

KEY_SECONDS, DOWN_SECONDS, SECONDS_BETWEEN_RESTARTS = 5, 2, 180
#: Threads and connections come and go with the faults, so each of three processes has a ceiling.
MOST = {"threads": 3 * 85, "descriptors": 3 * 400}
#: How much more the last quarter of a run may hold than the first half did.
GROWTH_IN_MIB = 16


def endless(corpora, seed, **options):
    shuffles = ("cuts", True, True)
    sources = [Sequences(c, 32, shuffle=s) for c, s in zip(corpora, shuffles, strict=True)]
    mix = MixtureSampler(sources, [2, 1, 1], 2000, seed=seed)
    loader = DataLoader(mix.concat(), 4, sampler=mix, **options)
    return loader, chain.from_iterable(repeat(loader))


def held():
    """By this process and its workers, which are forks of it."""
    own, totals = psutil.Process(), dict.fromkeys(["MiB", *MOST], 0)
    for process in (
        own,
        *map(psutil.Process, (c.pid for c in torch.multiprocessing.active_children())),
    ):
        memory = process.memory_info()
        totals["MiB"] += (memory.rss - memory.shared) / 2**20
        totals["threads"] += process.num_threads()
        totals["descriptors"] += process.num_fds()
    return totals


def restart_now_and_then(server, seconds, seed, stop, restarts):
    draws, usual = random.Random(seed), min(seconds / 2, SECONDS_BETWEEN_RESTARTS)
    while not stop.wait(usual * draws.uniform(0.5, 1)):
        server.close()
        time.sleep(DOWN_SECONDS)
        server.start()
        restarts.append(time.monotonic())


def soak(seconds, seed, folder, store):
    (folder / "files").mkdir()
    files, keys, failures = stored.write(folder / "files"), folder / "keys", folder / "failures"
    stored.opened(store, store.bucket(files).url("web")).save(folder / "far.corpus")
    command = store.provider.credential_process(store.server_endpoint, KEY_SECONDS, keys)
    (folder / "config").write_text(f"[profile run]\ncredential_process = {command}")
    os.environ["AWS_CONFIG_FILE"] = str(folder / "config")
    options = {"endpoint": store.endpoint, "profile": "run"}
    far = Corpus(folder / "far.corpus", storage_options=options)
    failures.write_text("0")
    stop, restarts, samples, count = threading.Event(), [], [], 0
    arguments = (store.server, seconds, seed, stop, restarts)
    restarter = threading.Thread(target=restart_now_and_then, args=arguments)
    with slow_mount(files, 0, failures) as point:
        corpora = [far, far, Corpus(f"{point}/web", mmap=False)]
        workers = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "fork"}
        loaders, streams = zip(*(endless(corpora, seed, **o) for o in (workers, {})), strict=True)
        _, right = endless([Corpus(files / "web")] * 3, seed)
        failures.write_text("0.02")
        store.proxy.set(**dict.fromkeys(DRAWN, 0.02), slow_seconds=2, seed=seed)
        restarter.start()
        try:
            began = time.monotonic()
            for expected, *found in zip(right, *streams, strict=True):
                torch.testing.assert_close(found, [expected] * len(found))
                count += 1
                if (elapsed := time.monotonic() - began) > len(samples) * seconds / 200:
                    samples.append(held())
                if elapsed > seconds:
                    break
                time.sleep(0.01)
        finally:
            stop.set()
            restarter.join()
        retries = [loader.read_stats()["retries"] for loader in loaders]
    counts = store.proxy.counts()
    faults = {name: getattr(counts, name) for name in DRAWN}
    faults |= {"restarts": len(restarts), "keys": len(counts.signers), "retries": min(retries)}
    print(f"{count:,} batches were right in each of two loaders, under {faults}")
    assert min(faults.values()) > 0
    assert len(identity.logged_keys(keys)) > seconds / KEY_SECONDS
    check_is_flat(samples)


def check_is_flat(samples):
    """By samples and not by time, since an outage may take all of a short run's quarter."""
    size = len(samples) // 4
    for name in samples[0]:
        values = [sample[name] for sample in samples]
        quarters = [statistics.median(values[at * size :][:size]) for at in range(4)]
        print(f"{name} in each quarter: {list(map(round, quarters))}, at most {max(values):.0f}")
        assert quarters[3] <= MOST.get(name, max(values[: 2 * size]) + GROWTH_IN_MIB), name


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch, running_store() as running:
        soak(60 * given.minutes, given.seed, Path(scratch), running)
