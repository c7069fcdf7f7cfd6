"""A framework whose internals have changed is named, with its version and a way round."""

import json

import pytest
from support.processes import python

pytestmark = pytest.mark.slow

BATCHES = [[0, 1], [2, 3], [4, 5], [6, 7]]


def renamed(*names):
    return {rf"\b{name}\b": f"{name}_2" for name in names}


def body_moved(cls, method="__iter__"):
    """The method's body goes to a helper."""
    head = rf"(?s)(class {cls}\b.*?    def {method}\(self\)[^:]*:\n)"
    return {head: r"\1        return self._helper()\n\n    def _helper(self):\n"}


WRAPPERS = {
    "the shard and its attribute": {
        **renamed("BatchSamplerShard"),
        r"self\.batch_sampler = batch_sampler\n(?=\s+self\.num_processes)": (
            "self.inner = batch_sampler\n"
        ),
        r"self\.batch_sampler\b(?=(?s:.*)class IterableDatasetShard)": "self.inner",
    },
    "the shard, under its old name too": {
        r"class BatchSamplerShard\b": "class Shard",
        r"(?=class IterableDatasetShard)": "BatchSamplerShard = Shard\n",
    },
    "the loader's body": body_moved("DataLoaderShard"),
    "the dispatcher's body": body_moved("DataLoaderDispatcher"),
    "the loader": renamed("DataLoaderShard"),
    "the count of passes": renamed("iteration"),
    "the skipped batches": renamed("skip_batches"),
}
ACCELERATOR = {
    "the remainder": renamed("remainder"),
    "the last batch's flag": renamed("end_of_dataloader"),
    "the prepared flag": renamed("_is_accelerate_prepared"),
}
FIT_LOOP = {
    "fetchers.py": renamed("fetchers"),
    "the states to load": renamed("_combined_loader_states_to_load"),
    "the epoch's start": renamed("on_advance_start"),
    "the count of batches": renamed("batch_progress"),
}
TRAINER = {
    "the topology": renamed("distributed_sampler_kwargs"),
    "predict's wrapper": renamed("_IndexBatchSamplerWrapper"),
}
FABRIC = {
    "the sampler's check": renamed("_requires_distributed_sampler"),
    "the wrapper's body": body_moved("_FabricDataLoader"),
}
GROUPS = [
    ("accelerate", WRAPPERS | {"accelerate": {}}, ["plain", "sharded", "helper"]),
    ("accelerate", ACCELERATOR | {"the mesh": renamed("ds_device_mesh")}, ["plain", "helper"]),
    ("lightning", FIT_LOOP | TRAINER | {"lightning": {}}, ["trainer", "elastic", "fabric"]),
    ("lightning", FABRIC, ["fabric"]),
    ("torchdata", {"adapters.py": renamed("adapters"), "torchdata": {}}, ["nodes"]),
]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    cases = {
        name: (package, edits, jobs)
        for package, group, jobs in GROUPS
        for name, edits in group.items()
    }
    printed = python("-m", "support.future", json.dumps(cases), cwd=tmp_path_factory.mktemp("f"))
    return json.loads(printed.splitlines()[-1])


def test_unedited_copies_are_silent(outcomes):
    for package, jobs in (("accelerate", "plain helper"), ("lightning", "trainer elastic fabric")):
        for job in jobs.split():
            assert outcomes[package][job] == {"batches": BATCHES, "warnings": []}
    assert outcomes["accelerate"]["sharded"] == {"batches": BATCHES[1::2], "warnings": []}


@pytest.mark.parametrize("change", WRAPPERS)
def test_plain_prepare_names_the_helper_which_works(outcomes, change):
    found = outcomes[change]
    for job in ("plain", "sharded"):
        assert found[job]["error"].startswith(f"RuntimeError: accelerate {found['version']} ")
        assert "Use shardeck.integrations.accelerate.prepare" in found[job]["error"]
    assert found["helper"] == {"batches": BATCHES, "warnings": []}


@pytest.mark.parametrize("change", ACCELERATOR)
def test_the_helper_refuses(outcomes, change):
    error = outcomes[change]["helper"]["error"]
    assert error.startswith(f"RuntimeError: accelerate {outcomes[change]['version']} ")
    assert "leave the loader unprepared" in error


def test_a_mesh_that_cannot_be_seen(outcomes):
    found = outcomes["the mesh"]
    assert "does not use ds_device_mesh" in found["plain"]["error"]
    (warning,) = found["helper"]["warnings"]
    assert found["version"] in warning
    assert "prepare the model before the loader" in warning


@pytest.mark.parametrize("change", [*FIT_LOOP, *TRAINER, *FABRIC])
def test_lightning_warns_once_and_goes_on(outcomes, change):
    found = outcomes[change]
    job = found["fabric" if change in FABRIC else "trainer"]
    (warning,) = job["warnings"]
    assert f"lightning {found['version']} is not as shardeck expects" in warning
    assert "group=" in warning
    assert job["batches"] == BATCHES
    if change in FIT_LOOP:
        assert (
            f"ElasticResume cannot follow lightning {found['version']}" in found["elastic"]["error"]
        )


def test_torchdatas_nodes_warn(outcomes):
    assert outcomes["torchdata"]["nodes"] == {"batches": BATCHES, "warnings": []}
    found = outcomes["adapters.py"]
    (warning,) = found["nodes"]["warnings"]
    assert f"torchdata {found['version']} is not as shardeck expects" in warning
