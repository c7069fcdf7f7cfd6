"""Four processes, arranged with model-parallel dimensions."""

import lightning
import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.data_loader import prepare_data_loader
from accelerate.state import AcceleratorState
from lightning.fabric.strategies import ModelParallelStrategy as FabricModelParallel
from lightning.pytorch.strategies import ModelParallelStrategy
from support.streams import by_step, chunks
from torch.distributed.device_mesh import init_device_mesh

from on_ranks.common import everyone
from on_ranks.lightning_parts import Recorder, trainer
from shardeck import DataLoader, DistributedSampler, Permutation, gather, verify
from shardeck.integrations.accelerate import prepare


def mesh_of(**sizes):
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def assert_shared(batches, data_ranks, n=24):
    """Processes of equal data rank have equal batches, and the ranks read the epoch once."""
    shares = everyone([list(map(int, batch)) for batch in batches])
    by_rank = dict(zip(data_ranks, shares, strict=True))
    assert shares == [by_rank[rank] for rank in data_ranks]
    assert by_step(by_rank.values()) == chunks(list(Permutation(n)), 3 * len(by_rank))


def check_peers_get_equal_batches_and_rows_are_gathered_once():
    cases = [
        (mesh_of(dp=2, tp=2)["dp"], [0, 0, 1, 1]),
        (mesh_of(dp=2, cp=2).get_group("dp"), [0, 0, 1, 1]),
        (mesh_of(pp=2, dp=2)["dp"], [0, 1, 0, 1]),
        (mesh_of(pp=2, dp=1, tp=2)["dp"], [0, 0, 0, 0]),
        (mesh_of(replicate=2, shard=2, tp=1)["replicate", "shard"], [0, 1, 2, 3]),
        (mesh_of(replicate=1, shard=2, tp=2)["replicate", "shard"], [0, 0, 1, 1]),
    ]
    for group, data_ranks in cases:
        assert_shared(DataLoader(range(24), 3, shuffle=True, group=group), data_ranks)
        loader = DataLoader(range(1013), 8, shuffle=True, group=group)
        verify(loader)
        assert gather(torch.cat(list(loader)), loader).tolist() == list(range(1013))


def check_gather_drops_peers_copies_under_explicit_ranks():
    sampler = DistributedSampler(21, 2, dist.get_rank() // 2)
    assert gather(torch.tensor(list(sampler)), sampler).tolist() == list(range(21))


def check_only_the_last_pipeline_stage_need_gather():
    group = mesh_of(pp=2, dp=2)["dp"]
    if dist.get_rank() >= 2:
        sampler = DistributedSampler(21, group=group)
        verify(sampler, group=group)
        assert gather(list(sampler), sampler) == list(range(21))


def check_verify_catches_peers_that_disagree():
    mesh = mesh_of(dp=2, tp=2)
    with pytest.raises(ValueError, match="seed: 0 on ranks 0, 2; 1 on ranks 1, 3"):
        verify(DistributedSampler(9, seed=mesh.get_local_rank("tp"), group=mesh["dp"]))


def check_the_wrong_group_is_refused():
    with pytest.raises(ValueError, match="dimension 'tp'"):
        DistributedSampler(9, group=mesh_of(dp=2, tp=2))
    group = dist.new_group([0, 1])
    if dist.get_rank() >= 2:
        with pytest.raises(ValueError, match="not a member"):
            DistributedSampler(9, group=group)


def both_loaders(**topology):
    yield DataLoader(range(24), 3, shuffle=True, **topology)
    yield torch.utils.data.DataLoader(range(24), 3, sampler=DistributedSampler(24, **topology))


def check_accelerate_on_a_mesh():
    accelerator = Accelerator(cpu=True)
    cases = [
        ({"dp_shard": 2, "tp": 2}, [0, 0, 1, 1]),
        ({"dp_replicate": 2, "cp": 2}, [0, 0, 1, 1]),
        ({"tp": 4}, [0] * 4),
    ]
    for sizes, data_ranks in cases:
        # Where `parallelism_config` puts it. That option itself accepts only GPUs.
        accelerator.state.device_mesh = mesh_of(**sizes)
        for way in (accelerator.prepare, lambda loader: prepare(accelerator, loader)):
            for loader in both_loaders():
                prepared = way(loader)
                assert len(prepared) == 8 // len(set(data_ranks))
                assert_shared(prepared, data_ranks)
            for loader in both_loaders(num_replicas=4):
                with pytest.raises(ValueError, match="peers would get different batches"):
                    list(way(loader))
    AcceleratorState._reset_state()
    for loader in both_loaders():
        assert_shared(
            prepare_data_loader(loader, torch_device_mesh=mesh_of(dp_shard=2, tp=2)), [0, 0, 1, 1]
        )
    loader = DataLoader(range(24), 3, shuffle=True)
    assert_shared(prepare_data_loader(loader, torch_device_mesh=mesh_of(tp=4)), [0] * 4)


class ParallelRecorder(Recorder):
    def configure_model(self):
        pass


def check_lightning_with_tensor_parallelism():
    for loader in both_loaders():
        model = ParallelRecorder()
        trainer(strategy=ModelParallelStrategy(2, 2), max_epochs=1).fit(model, loader)
        assert_shared(model.trained, [0, 0, 1, 1])
    strategy = FabricModelParallel(lambda model, mesh: model, 2, 2)
    fabric = lightning.Fabric(accelerator="cpu", devices=4, strategy=strategy)
    fabric.launch()
    assert_shared(fabric.setup_dataloaders(DataLoader(range(24), 3, shuffle=True)), [0, 0, 1, 1])
