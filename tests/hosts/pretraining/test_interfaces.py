"""What the two adapters export, and what they say to a framework whose interface differs."""

import importlib.util
import shutil
from pathlib import Path

import pytest
from support import api
from support.processes import python

pytestmark = pytest.mark.slow

IMPORTS = """
import sys, shardeck.integrations
assert not {"megatron", "torchtitan"} & set(sys.modules)
try:
    getattr(shardeck.integrations, sys.argv[1])
except ImportError as error:
    print(error)
"""


def test_the_public_names():
    modules = [f"shardeck.integrations.{name}" for name in ("megatron", "torchtitan")]
    surface = {name.split(".", 2)[2]: value for name, value in api.surface(modules)}
    options = ["*, shuffle=True", "*, remix=False", "*, adopt=False"]
    assert surface["megatron.DatasetProvider"] == ["data=None", *options]
    fields = """max_num_documents=None num_mtp_layers=0 dataset weights=None split=None part=None
        seed=0 shuffle=True mmap=None storage_options=None cache=None remix=False adopt=False
        repeat=True"""
    assert surface["torchtitan.DataLoader.Config"] == [f"*, {each}" for each in fields.split()]
    members = ("", ".Config", ".__iter__", ".close", ".load_state_dict", ".state_dict")
    assert set(surface) == {
        *(f"megatron.DatasetProvider{member}" for member in ("", ".is_distributed")),
        *(f"torchtitan.DataLoader{member}" for member in members),
    }


@pytest.mark.parametrize(
    ("file", "old", "new", "difference"),
    [
        ("torchtitan/trainer.py", "dp_world_size=", "size=", "__init__ does not use dp_world_size"),
        (
            "torchtitan/components/data/loader.py",
            "num_mtp_layers: int = 0",
            "num_mtp_layers: int = 0; skip: int = 0",
            "has the fields ['max_num_documents', 'num_mtp_layers', 'skip']",
        ),
        ("megatron/training/training.py", "is_distributed", "is_wide", "not use is_distributed"),
        ("megatron/training/training.py", "import math", "import absent", "module named 'absent'"),
    ],
)
def test_another_interface_is_refused_with_its_version(file, old, new, difference, tmp_path):
    name = file.partition("/")[0]
    installed = Path(importlib.util.find_spec(name).submodule_search_locations[0])
    shutil.copytree(installed, tmp_path / name)
    (tmp_path / file).write_text((tmp_path / file).read_text().replace(old, new))
    package = "megatron/core" if name == "megatron" else name
    with open(tmp_path / package / "__init__.py", "a") as start:
        start.write("__version__ = '9.9.0'\n")
    printed = python("-c", IMPORTS, name, path=tmp_path)
    assert printed.startswith(f"{package.replace('/', '-')} 9.9.0 is not as shardeck")
    assert difference in printed
