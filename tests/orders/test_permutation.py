import copy
import itertools
import multiprocessing
import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from support.processes import environment, python

from shardeck import Permutation

AROUND_POWERS = [2**k + offset for k in range(11, 23) for offset in (-1, 0, 1)]


def test_it_is_a_bijection():
    for n in [*range(2001), *AROUND_POWERS]:
        assert np.array_equal(np.sort(Permutation(n, seed=n)[:]), np.arange(n)), n


@pytest.mark.parametrize("k", range(23, 64))
def test_the_inverse_round_trips_at_huge_sizes(k):
    for n in (n for n in (2**k - 1, 2**k, 2**k + 1) if n < 2**63):
        order = Permutation(n, seed=k, epoch=3)
        positions = np.r_[np.random.default_rng(k).integers(n, size=2000), 0, n - 1]
        indices = order[positions]
        assert 0 <= indices.min() <= indices.max() < n
        assert np.array_equal(order.position_of(indices), positions)
        assert order[order.position_of(n - 1)] == n - 1


@given(st.integers(0, 300).flatmap(lambda n: st.tuples(st.just(n), st.slices(n + 5))))
def test_slices_behave_as_a_lists(case):
    n, span = case
    order = Permutation(n)
    assert order[span].tolist() == [order[at] for at in range(n)][span]


def test_every_form_of_index():
    order = Permutation(300, seed=np.int8(1), epoch=torch.tensor(2))
    values = order[:]
    assert values.dtype == np.int64
    assert type(order[np.uint8(3)]) is int
    assert (order[-1], order[torch.tensor(4)]) == (values[-1], values[4])
    grid = np.array([[1, -2], [100, 0]], np.int8)
    for positions in (grid, grid.T, grid.astype(">i4"), torch.tensor(grid), [5, 1], [], range(3)):
        assert np.array_equal(order[positions], values[np.asarray(positions, np.int64)])
    assert order[5 :: 10**30].tolist() == [values[5]]
    assert list(order) == np.asarray(order).tolist() == values.tolist()
    assert (299 in order, 300 in order, 10**11 in Permutation(10**12)) == (True, False, True)
    assert list(pickle.loads(pickle.dumps(order))) == list(copy.deepcopy(order)) == list(order)


@pytest.mark.parametrize(
    ("call", "error", "named"),
    [
        (lambda: Permutation(-1), ValueError, "n .*-1"),
        (lambda: Permutation(2**63), ValueError, str(2**63)),
        (lambda: Permutation(10**5000), ValueError, "n .*huge"),
        (lambda: Permutation(5.0), TypeError, "n .*5.0"),
        (lambda: Permutation(True), TypeError, "True"),
        (lambda: Permutation(5, seed=2**64), ValueError, f"seed .*{2**64}"),
        (lambda: Permutation(5, seed=-(2**63) - 1), ValueError, "seed"),
        (lambda: Permutation(5, epoch=-1), ValueError, "epoch .*-1"),
        (lambda: Permutation(5)[5], IndexError, "position 5"),
        (lambda: Permutation(5)[-6], IndexError, "position -6"),
        (lambda: Permutation(0)[0], IndexError, "position 0"),
        (lambda: Permutation(5)[1.5], TypeError, "1.5"),
        (lambda: Permutation(5)[[1, 7]], IndexError, "position 7"),
        (lambda: Permutation(5)[np.array([2**64 - 1], np.uint64)], IndexError, str(2**64 - 1)),
        (lambda: Permutation(5)[np.array([1.0])], TypeError, "integers"),
        (lambda: Permutation(5)[np.array([True] * 5)], TypeError, "integers"),
        (lambda: Permutation(5).position_of(-1), IndexError, "index -1"),
        (lambda: Permutation(5).position_of([5]), IndexError, "index 5"),
        (lambda: Permutation(2**63 - 1)[:], MemoryError, str(2**63 - 1)),
        (lambda: Permutation(10**17)[:], MemoryError, str(10**17)),
    ],
)
def test_bad_input_is_named(call, error, named):
    with pytest.raises(error, match=named):
        call()


def test_small_orders_are_equally_likely():
    seen = dict.fromkeys(itertools.permutations(range(5)), 0)
    for epoch in range(12_000):
        seen[tuple(Permutation(5, epoch=epoch))] += 1
    assert stats.chisquare(list(seen.values())).pvalue > 1e-4


@pytest.mark.parametrize("n", [50_000, 2**20 + 1, 10**12])
def test_neighbours_and_neighbouring_keys_are_unrelated(n):
    def sample(seed, epoch):
        return Permutation(n, seed, epoch)[:50_000]

    first = sample(0, 1)
    others = [
        np.arange(50_000) * (n // 50_000),
        np.roll(first, 1),
        np.roll(first, 1024),
        sample(0, 2),
        sample(1, 1),
        sample(1, 0),
    ]
    for other, bucket in itertools.product(others, (lambda x: x * 16 // n, lambda x: x % 13)):
        table = stats.contingency.crosstab(bucket(first), bucket(other)).count
        assert stats.chi2_contingency(table).pvalue > 1e-4


def test_neighbours_do_not_keep_their_gap():
    orders = np.array([Permutation(24, epoch=epoch)[:] for epoch in range(20_000)])
    gaps = np.bincount((np.diff(orders) % 24).ravel())[1:]
    assert stats.chisquare(gaps).pvalue > 1e-4


def checksum(_=None):
    return int(Permutation(10**12)[:3_000_000].sum())


@pytest.mark.slow
def test_threads_change_nothing_and_survive_fork(monkeypatch):
    threaded = checksum()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(checksum).get(timeout=60) == threaded
    monkeypatch.setenv("SHARDECK_NUM_THREADS", "1")
    assert checksum() == threaded
    monkeypatch.setenv("SHARDECK_NUM_THREADS", "0")
    with pytest.raises(ValueError, match=r'SHARDECK_NUM_THREADS .*"0"'):
        checksum()


def test_a_large_fill_lets_other_threads_run():
    order, go, ran = Permutation(10**12), threading.Event(), []
    order[:1]
    other = threading.Thread(target=lambda: go.wait() and ran.append(True))
    other.start()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so that only a release of the GIL lets it in
    try:
        go.set()
        order[:50_000_000]
        assert ran
    finally:
        sys.setswitchinterval(interval)
        other.join()


INTERRUPTED = """
import re, signal, shardeck
signal.signal(signal.SIGALRM, signal.default_int_handler)
order = shardeck.Permutation(10**12)
signal.setitimer(signal.ITIMER_REAL, 0.02)
try:
    order[:250_000_000]
except KeyboardInterrupt:
    print(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_ctrl_c_ends_a_fill_early():
    peak_kib = int(python("-c", INTERRUPTED, SHARDECK_BACKEND="scalar"))
    assert peak_kib < 1_000_000  # a finished fill would have touched 2 GB


@pytest.mark.slow
def test_importing_loads_no_torch():
    code = "import shardeck, sys; shardeck.Permutation(9)[:]; print('torch' in sys.modules)"
    assert python("-c", code).strip() == "False"


@pytest.mark.slow
def test_an_unknown_back_end_is_refused():
    env = environment(SHARDECK_BACKEND="mmx")
    done = subprocess.run([sys.executable, "-c", "import shardeck"], env=env, capture_output=True)
    assert b'SHARDECK_BACKEND: no back end "mmx"' in done.stderr
