"""What was released stays as it was, and nothing becomes public by accident.

Each file of `fixtures/api` is one release, named by its commit or its version, and never changes.
A new name goes into `ADDED`.
"""

import inspect
import json
from pathlib import Path

import pytest
import torch.utils.data
from support import api
from support.processes import TESTS

import shardeck

RELEASES = {file.stem: json.loads(file.read_text()) for file in (TESTS / "fixtures/api").iterdir()}

# Exported since the latest release, as "shardeck.Name".
ADDED = []
# Defaults that the changelog says have changed.
CHANGED = {"shardeck.MixtureSampler.summary": ["epochs=None"]}

either_part = pytest.mark.parametrize(
    "modules",
    [
        pytest.param(api.CORE, id="core"),
        pytest.param(api.INTEGRATIONS, id="integrations", marks=pytest.mark.slow),
    ],
)


def within(modules, names):
    return {name for name in names if (".integrations." in name) == (modules is api.INTEGRATIONS)}


def takes_every_call(old, new):
    """Whether only defaults, and arguments with defaults, were added."""
    names = [parameter.partition("=")[0] for parameter in old]
    kept = [p for p in new if p.partition("=")[0] in names]
    in_turn = [p.partition("=")[0] for p in new if not p.startswith(("*, ", "**"))]
    were_in_turn = [name for name in names if not name.startswith(("*, ", "**"))]
    return (
        in_turn[: len(were_in_turn)] == were_in_turn
        and len(kept) == len(old)
        and all(p in new for p in old if "=" in p)
        and all("=" in p for p in new if p not in kept)
    )


@pytest.mark.parametrize(
    ("new", "allowed"),
    [
        (["a", "b=1", "*, c=2"], True),
        (["a=None", "b=1", "d=0", "*, e=0", "*, c=2"], True),
        (["a", "b=2", "*, c=2"], False),
        (["a", "b", "*, c=2"], False),
        (["z", "b=1", "*, c=2"], False),
        (["a", "d=0", "b=1", "*, c=2"], False),
        (["a", "*, b=1", "*, c=2"], False),
        (["a", "b=1", "*, c=2", "*, d"], False),
        (["a", "b=1"], False),
    ],
)
def test_which_changes_are_allowed(new, allowed):
    assert takes_every_call(["a", "b=1", "*, c=2"], new) == allowed


@either_part
@pytest.mark.parametrize("release", sorted(RELEASES))
def test_released_names_and_signatures_still_hold(modules, release):
    now, broken = dict(api.surface(modules)), {}
    for name in within(modules, RELEASES[release]):
        old, new = CHANGED.get(name, RELEASES[release][name]), now.get(name)
        if isinstance(old, list) and isinstance(new, list):
            holds = takes_every_call(old, new)
        else:
            holds = new == old or (old, new) == ("value", "settable")
        if not holds:
            broken[name] = (old, new)
    assert broken == {}


@either_part
def test_only_the_listed_names_are_exported(modules):
    names = (name for release in RELEASES.values() for name in release)
    released = {name for name in names if name.rpartition(".")[0] in modules}
    assert set(dict(api.exported(modules))) == released | within(modules, ADDED)


@either_part
def test_everything_public_has_a_docstring(modules):
    for name, item in api.exported(modules):
        assert item.__doc__, name
        for member, value in api.members(item).items() if inspect.isclass(item) else ():
            assert value.__doc__ or member in api.PROTOCOLS, f"{name}.{member}"


def test_type_checkers_see_every_name():
    """A stub exports only what its `__all__` lists."""
    stub = {}
    exec(Path(shardeck.__file__).with_suffix(".pyi").read_text(), stub)
    assert sorted(stub["__all__"]) == sorted(shardeck.__all__)
    assert all(stub[name] is getattr(shardeck, name) for name in shardeck.__all__)


def test_released_classes_can_stand_in_for_torchs():
    data = torch.utils.data
    for name in ("Distributed", "Mixture", "Weighted", "BlockShuffle"):
        assert issubclass(getattr(shardeck, f"{name}Sampler"), data.DistributedSampler)
    assert issubclass(shardeck.DistributedBatchSampler, data.BatchSampler)
    assert issubclass(shardeck.TokenBatchSampler, data.Sampler)
    assert issubclass(shardeck.DataLoader, data.DataLoader)
