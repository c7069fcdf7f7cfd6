"""Saved state: old formats load, and damaged state is refused without a trace."""

import json
import random
from itertools import islice

import pytest
from support.damage import damaged_states
from support.processes import TESTS
from support.streams import GROUPS, LENGTHS, SAMPLERS

import shardeck

VERSION = 1


def sources():
    yield from SAMPLERS.items()
    yield "tokens", lambda: shardeck.TokenBatchSampler(SAMPLERS["mixture"](), LENGTHS, 60)
    yield (
        "long_tokens",
        lambda: shardeck.TokenBatchSampler(
            shardeck.DistributedSampler(53_000), LENGTHS * 1000, 60, steps_per_epoch=5000
        ),
    )
    yield "groups", lambda: shardeck.GroupedBatchSampler(SAMPLERS["shuffle"](), GROUPS, 3)
    yield (
        "source_steps",
        lambda: shardeck.GroupedBatchSampler(
            SAMPLERS["mixture"](), "source", global_batch_size={0: 2, 1: 4}
        ),
    )
    yield (
        "limited_tokens",
        lambda: shardeck.TokenBatchSampler(
            SAMPLERS["shuffle"](), LENGTHS, 15, max_rows=2, too_long="alone"
        ),
    )
    yield "remixed", lambda: shardeck.MixtureSampler({"a": 40, "b": 13}, [2, 1], 100)
    yield (
        "reordered",
        lambda: shardeck.MixtureSampler({"new": 5, "kept": SAMPLERS["mixture"]()}, [1, 2], 100),
    )


SOURCES = dict(sources())
REMIXES = ("remixed", "reordered")


def fixture(name, version=VERSION):
    """A file never changes, so kinds of order that came later have files of their own."""
    files = (TESTS / "fixtures").glob(f"state_v{version}*.json")
    (saved,) = (entries[name] for f in files if name in (entries := json.loads(f.read_text())))
    return saved


@pytest.mark.parametrize("version", range(1, VERSION + 1))
@pytest.mark.parametrize("name", SOURCES)
def test_every_released_format_loads(version, name):
    saved = fixture(name, version)
    source = SOURCES[name]()
    source.load_state_dict(saved["state"])
    if version == VERSION:
        assert json.dumps(source.state_dict()) == json.dumps(saved["state"])
    assert list(islice(source, 5)) == saved["next"]


@pytest.mark.parametrize("name", [name for name in SOURCES if name not in REMIXES])
def test_a_run_saves_what_the_release_saved(name):
    saved = fixture(name)["state"]
    source = SOURCES[name]()
    source.set_epoch(saved["epoch"])
    list(islice(source, saved["position"]))
    assert json.dumps(source.state_dict()) == json.dumps(saved)


GOOD = shardeck.DistributedSampler(12).state_dict()


@pytest.mark.parametrize(
    ("state", "error", "named"),
    [
        (shardeck.DistributedSampler(13).state_dict(), ValueError, "size is 13, but here it is 12"),
        (shardeck.DistributedSampler(12, seed=1).state_dict(), ValueError, "seed is 1"),
        (shardeck.DistributedSampler(12, shuffle=False).state_dict(), ValueError, "shuffle"),
        ({"version": 2, "other": 1}, ValueError, "version 2 is newer"),
        *[
            ({k: v for k, v in GOOD.items() if k != key}, ValueError, f"missing.*{key}")
            for key in GOOD
        ],
        (GOOD | {"extra": 1}, ValueError, "unknown key 'extra'"),
        (GOOD | {"position": 13}, ValueError, "position .*13"),
        (GOOD | {"position": -1}, ValueError, "position .*-1"),
        (GOOD | {"epoch": 1.0}, TypeError, "epoch .*1.0"),
        (GOOD | {"order": "[" * 500_000}, ValueError, "order is damaged"),
        (GOOD | {"order": '{"size":' + "9" * 10**5 + "}"}, ValueError, "order is damaged"),
        (GOOD | {"order": "[]"}, ValueError, "JSON object"),
        (GOOD | {"order": None}, TypeError, "order .*None"),
        ([GOOD], TypeError, "must be a dict"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_state_is_refused_by_name(state, error, named):
    sampler = shardeck.DistributedSampler(12, seed=0)
    sampler.load_state_dict(GOOD | {"epoch": 2, "position": 5})
    with pytest.raises(error, match=named):
        sampler.load_state_dict(state)
    assert list(sampler) == shardeck.Permutation(12, 0, 2)[5:].tolist()


def test_an_order_beyond_the_limit_is_not_parsed():
    with pytest.raises(ValueError, match=r"order is too long.*over 2..28"):
        shardeck.DistributedSampler(12).load_state_dict(GOOD | {"order": " " * (2**28 + 1)})


@pytest.mark.parametrize("item", ["[],", "{},"])
def test_an_order_of_empty_lists_is_not_parsed(item):
    with pytest.raises(ValueError, match="it has 33,000,002 lists"):
        shardeck.DistributedSampler(12).load_state_dict(
            GOOD | {"order": f"[{item * 33_000_000}[]]"}
        )


@pytest.mark.filterwarnings("ignore:shardeck")
@pytest.mark.parametrize("name", SOURCES)
def test_fuzzed_state_is_refused_cleanly_or_works(name):
    state = fixture(name)["state"]
    rng, source, refusals = random.Random(name), SOURCES[name](), []
    for damaged in damaged_states(state, rng):
        before = source.state_dict()
        try:
            source.load_state_dict(damaged, remix=name in REMIXES and rng.random() < 0.5)
        except (TypeError, ValueError) as error:
            refusals.append(str(error))
            assert source.state_dict() == before
        else:
            assert min(source.remaining, 2) == len(list(islice(source, 2)))
    assert len(refusals) > 900
    assert [text for text in refusals if "state" not in text or len(text) > 1000] == []
