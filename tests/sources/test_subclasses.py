"""Which subclasses of `Sequences` have their batches made in one piece."""

import functools

import pytest
from support.corpora import numbered

from shardeck import Corpus, DataLoader, MixtureSampler, Sequences
from shardeck._sources import source_of


def blank(item):
    return {name: 0 * tensor for name, tensor in item.items()}


class Named(Sequences):
    name = "web"


class OwnItem(Sequences):
    @functools.wraps(Sequences.__getitem__)
    def __getitem__(self, index):
        return blank(super().__getitem__(index))


class OwnItems(Sequences):
    def __getitems__(self, indices):
        return list(map(blank, super().__getitems__(indices)))


class Blanking:
    def __getitem__(self, index):
        return blank(super().__getitem__(index))

    def _source(self):
        """Its own, and nothing to do with ours."""


class Mixed(Blanking, Sequences):
    pass


class Inherited(OwnItem):
    pass


@pytest.mark.parametrize("kind", [Named, OwnItem, OwnItems, Mixed, Inherited])
def test_a_subclass_that_makes_its_own_items_is_never_bypassed(tmp_path, kind):
    data = kind(Corpus.write(tmp_path / "c", numbered([9] * 20), "uint16"), 8)
    assert source_of(data).is_pure == (kind is Named)
    mix = MixtureSampler([data], [1])
    for loader in (DataLoader(data, 4), DataLoader(mix.concat(), 4, sampler=mix)):
        assert next(iter(loader))["input_ids"].any() == (kind is Named)
