"""Four processes, arranged with model-parallel dimensions."""

import lightning
import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, ParallelismConfig
from accelerate.data_loader import prepare_data_loader
from accelerate.state import AcceleratorState
from lightning.fabric.strategies import ModelParallelStrategy as FabricModelParallel
from lightning.pytorch.strategies import ModelParallelStrategy
from support.ranks import error_of, everyone
from support.streams import by_step, chunks
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from hosts.accelerate.parts import accelerator_with
from hosts.lightning.parts import Recorder, trainer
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


def assert_refused(group, dimension):
    with pytest.raises(ValueError, match=f"includes the model-parallel dimension '{dimension}'"):
        DistributedSampler(9, group=group)


def check_a_model_parallel_dimension_by_any_name():
    for name in ("TP", "tensor-parallel", "seqParallel", "cp_ring", "ulysses", "mp0"):
        mesh = mesh_of(dp=2, **{name: 2})
        assert_refused(mesh, name)
        assert_refused(mesh.get_group(name), name)
    assert_refused(mesh_of(dp_shard_cp=2, tp=2)["dp_shard_cp"], "dp_shard_cp")
    assert DistributedSampler(9, group=mesh_of(fsdp=2, ep=2)).num_replicas == 4


def check_accelerates_flattened_meshes():
    mesh = ParallelismConfig(dp_shard_size=2, cp_size=2).build_device_mesh("cpu")
    for name in ("dp_shard_cp", "dp_cp"):
        assert_refused(mesh[name], "cp")
    assert_refused(mesh["dp_shard", "cp"]._flatten("data"), "cp")
    assert_refused(mesh["dp_shard_cp"].get_group(), ".*")  # It is the default group too.
    assert_shared(DataLoader(range(24), 3, shuffle=True, group=mesh["dp"]), [0, 0, 1, 1])

    mesh = ParallelismConfig(cp_size=2, tp_size=2).build_device_mesh("cpu")
    assert_refused(mesh["dp_shard_cp"].get_group(), "cp")
    mesh = ParallelismConfig(dp_shard_size=2, tp_size=2).build_device_mesh("cpu")
    for group in (mesh["dp_shard_cp"], mesh["dp_shard_cp"].get_group()):  # which has no cp
        assert_shared(DataLoader(range(24), 3, shuffle=True, group=group), [0, 0, 1, 1])


def check_torchtitans_views_of_one_mesh():
    def views(batch, cp):
        whole = mesh_of(world=4)
        data = whole._unflatten(0, (batch, cp), ("batch", "cp"))
        dense = whole._unflatten(0, (1, 4), ("dp_replicate", "fsdp"))
        sparse = whole._unflatten(0, (2, 2), ("efsdp", "ep"))
        return data, [data._flatten("loss"), dense, dense["fsdp"], sparse, whole]

    for batch, cp, data_ranks in ((2, 2, [0, 0, 1, 1]), (1, 4, [0] * 4)):
        data, others = views(batch, cp)
        assert_shared(DataLoader(range(24), 3, shuffle=True, group=data["batch"]), data_ranks)
        for group in others:
            assert_refused(group, "cp")
    data, others = views(4, 1)  # The meshes above are another model's, and do not count.
    assert [DistributedSampler(9, group=group).num_replicas for group in others] == [4] * 5


def check_megatrons_named_groups():
    def group_of(ranks, name):
        return dist.new_subgroups_by_enumeration(ranks, group_desc=name)[0]

    peers = group_of([[0, 1], [2, 3]], "CONTEXT_PARALLEL_GROUP")
    assert_refused(peers, "CONTEXT_PARALLEL_GROUP")
    assert_refused(group_of([[0, 1, 2, 3]], "DATA_PARALLEL_GROUP_WITH_CP"), ".*")
    group = group_of([[0, 2], [1, 3]], "DATA_PARALLEL_GROUP")
    assert_shared(DataLoader(range(24), 3, shuffle=True, group=group), [0, 0, 1, 1])
    assert "dimension 'CONTEXT_PARALLEL_GROUP'" in error_of(DataLoader(range(24)))
    dist.barrier()
    dist.destroy_process_group(peers)


def check_other_libraries_groups_and_meshes():
    class Managed(DeviceMesh):
        pass

    assert_refused(Managed("cpu", [[0, 1], [2, 3]], mesh_dim_names=("dp", "tp")), "tp")
    sampler = DistributedSampler(9, group=dist.ProcessGroup(dist.HashStore(), 1, 3))
    assert (sampler.num_replicas, sampler.rank) == (3, 1)


def check_half_of_the_data_parallel_ranks_is_refused():
    for names in (("dp_replicate", "dp_shard"), ("replicate", "shard"), ("fsdp", "ddp")):
        mesh = mesh_of(**dict.fromkeys(names, 2))
        for kept, left_out in (names, names[::-1]):
            for group in (mesh[kept], mesh.get_group(kept)):
                with pytest.raises(ValueError, match=f"leaves out .* dimension '{left_out}'"):
                    DistributedSampler(9, group=group)
        assert_shared(DataLoader(range(24), 3, shuffle=True, group=mesh), [0, 1, 2, 3])
    half = {"num_replicas": 2, "rank": dist.get_rank() % 2}
    assert_shared(DataLoader(range(24), 3, shuffle=True, **half), [0, 1, 0, 1])


def check_a_model_parallel_mesh_needs_a_group():
    mesh = mesh_of(dp=2, tp=2)
    stock = torch.utils.data.DataLoader(range(24), 3, sampler=DistributedSampler(24))
    for loader in (DataLoader(range(24), 3, shuffle=True), stock):
        with pytest.raises(ValueError, match=r"job has the .* dimension 'tp'.*mesh\['dp'\]"):
            next(iter(loader))
    assert_shared(DataLoader(range(24), 3, shuffle=True, group=mesh["dp"]), [0, 0, 1, 1])
    each_its_own = {"num_replicas": 4, "rank": dist.get_rank()}
    assert_shared(DataLoader(range(24), 3, shuffle=True, **each_its_own), [0, 1, 2, 3])
    mesh = mesh_of(dp=4, tp=1)
    assert_shared(DataLoader(range(24), 3, shuffle=True), [0, 1, 2, 3])


def check_peers_compare_their_orders():
    for sizes in ({"dp": 2, "tp": 2}, {"pp": 2, "dp": 1, "tp": 2}):
        mesh = mesh_of(**sizes)
        seed = mesh.get_local_rank("tp")
        loader = DataLoader(range(24), 3, shuffle=True, seed=seed, group=mesh["dp"])
        errors = everyone(error_of(loader))
        assert errors.count(None) == 2
        assert all("order's seed" in e for e in filter(None, errors))


def check_each_model_of_an_ensemble_has_its_own_order():
    mesh = mesh_of(ensemble=2, dp=2)
    seed = mesh.get_local_rank("ensemble")
    for group in (mesh["dp"], mesh.get_group("dp")):
        loader = DataLoader(range(24), 3, shuffle=True, seed=seed, group=group)
        _, rows = gather(torch.cat(list(loader)), loader, with_indices=True)
        assert rows.tolist() == list(Permutation(24, seed))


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


def check_the_helper_follows_a_mesh_that_is_made_later():
    for split, size in ((False, 3), (True, 6)):
        accelerator = accelerator_with(split_batches=split)
        loader = prepare(accelerator, DataLoader(range(24), size * (1 + split), shuffle=True))
        accelerator.state.device_mesh = mesh_of(dp_shard=2, tp=2)
        batches = list(loader)
        shares = everyone(torch.cat(batches).tolist())
        assert shares[::2] == shares[1::2]
        assert loader.batch_size == len(batches[0]) == size
        assert gather(torch.cat(batches), loader).tolist() == list(range(24))
        AcceleratorState._reset_state()


class ParallelRecorder(Recorder):
    def configure_optimizers(self):
        self.length = len(self.loader)
        return super().configure_optimizers()

    def configure_model(self):
        pass


def check_lightning_with_tensor_parallelism():
    for loader in both_loaders():
        model = ParallelRecorder()
        model.loader = loader
        trainer(strategy=ModelParallelStrategy(2, 2), max_epochs=1).fit(model, loader)
        assert_shared(model.trained, [0, 0, 1, 1])
        assert model.length == len(loader) == 4
    strategy = FabricModelParallel(lambda model, mesh: model, 2, 2)
    fabric = lightning.Fabric(accelerator="cpu", devices=4, strategy=strategy)
    fabric.launch()
    assert_shared(fabric.setup_dataloaders(DataLoader(range(24), 3, shuffle=True)), [0, 0, 1, 1])
