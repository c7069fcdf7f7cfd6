"""What the two adapters export."""

import pytest
from support import api

pytestmark = pytest.mark.slow


def test_the_public_names():
    modules = [f"shardeck.integrations.{name}" for name in ("megatron", "torchtitan")]
    surface = {name.split(".", 2)[2]: value for name, value in api.surface(modules)}
    options = ["*, shuffle=True", "*, remix=False", "*, adopt=False", "*, storage_options=None"]
    assert surface["megatron.DatasetProvider"] == ["data=None", *options, "*, balance=False"]
    fields = """max_num_documents=None num_mtp_layers=0 dataset weights=None split=None part=None
        seed=0 shuffle=True mmap=None storage_options=None cache=None remix=False adopt=False
        repeat=True balance=False"""
    assert surface["torchtitan.DataLoader.Config"] == [f"*, {each}" for each in fields.split()]
    members = ("", ".Config", ".__iter__", ".close", ".load_state_dict", ".state_dict")
    assert set(surface) == {
        *(f"megatron.DatasetProvider{member}" for member in ("", ".is_distributed")),
        *(f"torchtitan.DataLoader{member}" for member in members),
    }
