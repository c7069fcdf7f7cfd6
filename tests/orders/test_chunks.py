"""`chunk=`, beside its specification in docs/orders.md."""

import json
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import twin
from support.command import ask
from support.golden import pin

from shardeck import Corpus, DataLoader, DistributedSampler, MixtureSampler, Sequences

PINNED = {
    False: "[357, 358, 359, 360] fda9fa84819b225e",
    True: "[149, 150, 151, 152] 27de4f34e0d584f8",
}


def order(sampler, epoch):
    sampler.set_epoch(epoch)
    return list(islice(sampler, 300))


@given(
    st.integers(1, 300) | st.integers(1, 2**63 - 1),
    st.integers(2, 40) | st.just(2**63 - 1),
    st.integers(-(2**63), 2**64 - 1),
    st.integers(0, 1000),
)
def test_it_is_as_specified(n, chunk, seed, epoch):
    found = order(DistributedSampler(n, seed=seed, chunk=chunk), epoch)
    assert found == [twin.chunked(n, chunk, seed, 0, epoch, at) for at in range(min(n, 300))]
    assert len(set(found)) == len(found)


def test_a_mixtures_sources_are_chunked_unless_they_are_samplers():
    def mixed(**more):
        return order(MixtureSampler([DistributedSampler(9), 23], [1, 2], 300, seed=4, **more), 0)

    chunked, plain = mixed(chunk=5), mixed()
    assert [index if index < 9 else None for index in chunked] == [
        index if index < 9 else None for index in plain
    ]
    rows = [index - 9 for index in chunked if index >= 9]
    assert rows == [twin.chunked(23, 5, 4, 2, *divmod(at, 23)) for at in range(200)]


def test_the_cuts_move_from_lap_to_lap():
    sampler = DistributedSampler(1600, chunk=16)
    assert len({order(sampler, epoch)[0] % 16 for epoch in range(100)}) == 16


def test_1_is_the_full_shuffle_and_nothing_is_added_to_its_state():
    for one, other in (
        (DistributedSampler(99), DistributedSampler(99, chunk=1)),
        (DistributedSampler(99, shuffle=False), DistributedSampler(99, shuffle=False, chunk=8)),
    ):
        assert (list(one), one.state_dict()) == (list(other), other.state_dict())
        assert "chunk" not in one.state_dict()["order"]


@pytest.mark.parametrize(
    "make",
    [lambda c: DistributedSampler(50, chunk=c), lambda c: MixtureSampler([50], [1], chunk=c)],
)
def test_state_has_it(make, tmp_path):
    for saved, own in ((1, 4), (4, 1), (4, 8)):
        with pytest.raises(ValueError, match=f"its chunk is {saved}, but here it is {own}"):
            make(own).load_state_dict(make(saved).state_dict())
    with pytest.raises(ValueError, match=r"chunk must be .* 0"):
        make(0)
    (tmp_path / "state.json").write_text(json.dumps(make(4).state_dict()))
    job, indices = f"--state {tmp_path}/state.json -w 1 -b 5", list(make(4))
    assert [row["index"] for row in ask(f"step 1 {job}")["samples"]] == indices[5:10]
    assert [row["step"] for row in ask(f"sample {indices[17]} {job}")["seen"]] == [3]


@pytest.mark.parametrize("is_mixed", [False, True])
def test_a_later_stage_reads_the_rest_of_a_chunked_lap_and_then_chunked_laps(tmp_path, is_mixed):
    corpus = Corpus.write(tmp_path / "a", np.arange(401).reshape(1, -1), np.uint16)

    def loader(**more):
        data = Sequences(corpus, 4, shuffle=False if not more else "cuts", **more)
        if not is_mixed:
            return DataLoader(data, 4, sampler=DistributedSampler(data, chunk=4))
        mix = MixtureSampler([data], [1], chunk=4)
        return DataLoader(mix.concat(), 4, sampler=mix)

    def tokens(batches):
        return [token for batch in batches for token in batch["targets"].ravel().tolist()]

    first = loader()
    read = tokens(islice(first, 10))
    second = loader(after=first.state_dict())
    both = [token for token in read + tokens(second) if token != -100]
    assert len(set(both)) == len(both) >= 380  # A few are lost where two pieces meet.
    later = tokens(second)
    steps = np.diff(later)
    assert np.count_nonzero(steps != 1) < len(steps) / 12
    # The values and the stage are permanent.
    assert pin(both + later) == PINNED[is_mixed]
    (described,) = json.loads(second.state_dict()["order"])["data"].values()
    stage = {name: described[0]["after"][0][name] for name in ("lap", "drawn", "source", "chunk")}
    assert stage == {"lap": 0, "drawn": 40, "source": 0 if is_mixed else None, "chunk": 4}
