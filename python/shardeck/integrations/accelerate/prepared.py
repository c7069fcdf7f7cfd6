"""Our loader, doing for an Accelerator what its own wrapper would. Two adapters build on it."""

import copy
import importlib
import weakref
from typing import Any, TypeVar

import torch.utils.data
from accelerate import Accelerator, DistributedType
from accelerate.utils import send_to_device, synchronize_rng_states

from shardeck._base import Shard
from shardeck._implicit import Host, Hosted, dealer_of
from shardeck._implicit.accelerate import gathering, lookups, schedulers
from shardeck._plans import Layout, Plan
from shardeck._run import Dealer, LoaderDealer, Topology
from shardeck._torch import BaseBatchSampler, DataLoader, LoaderIterator

_WORKER_SETTINGS = (
    *("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "generator"),
    *("multiprocessing_context", "prefetch_factor", "persistent_workers", "in_order"),
)

_Loader = TypeVar("_Loader", bound="PreparedLoader")


class Prepared(Host):
    """An Accelerator that was handed our loader."""

    def __init__(self, accelerator: Accelerator, dataset: Any) -> None:
        if accelerator.dispatch_batches:
            raise ValueError("dispatch_batches=True is not supported: each process reads its share")
        if accelerator.distributed_type == DistributedType.MEGATRON_LM:
            raise ValueError(
                "the Megatron-LM plugin rebuilds every loader, so the helper's would never be "
                "read: pass the loader to accelerator.prepare instead"
            )
        self.accelerator, self._dataset = accelerator, dataset

    def take(self, batches: BaseBatchSampler) -> BaseBatchSampler:
        """The batch sampler to read in place of the user's."""
        batching = dealer_of(batches).batching
        if (adapted := batching.with_padding_last()) is not batching:
            batches = copy.copy(batches)
            dealer_of(batches).set_batching(adapted)
        # Where `join_uneven_inputs` reads this setting, and overrides it.
        vars(batches).update(even_batches=self.accelerator.even_batches)
        self._batches, self._undivided = batches, batching
        self._settle(dealer_of(batches).run.topology)
        return batches

    def _settle(self, topology: Topology) -> None:
        self._meshes, self._shard = lookups.meshes(), _data_parallel(self.accelerator)
        topology.adopt(*self._shard, is_binding=True)
        if self.accelerator.split_batches:
            share = self._undivided.share(topology.resolve().replicas, "split_batches")
            self._batches.batch_size = share

    def shard(self, topology: Topology) -> Shard:
        if (now := lookups.meshes()) and now != self._meshes:  # made as the model was prepared
            self._settle(topology)
        topology.adopt(*self._shard, is_binding=True)
        return topology.resolve()

    def layout(self, dealer: Dealer) -> Layout:
        layout = super().layout(dealer)
        return layout if vars(self._batches)["even_batches"] else layout.without_padding()

    def length(self, dealer: Dealer) -> int:
        steps = super().length(dealer)
        schedulers.note_length(dealer.run)
        return steps

    def before_pass(self, dealer: LoaderDealer) -> bool:
        # "generator" is a random sampler's. An unbroken run would not synchronise in mid-epoch.
        kinds = [kind for kind in self.accelerator.rng_types or () if str(kind) != "generator"]
        if kinds and not dealer.cursor.upcoming().offset:
            synchronize_rng_states(kinds)
        return True

    def note_inspection(self, dealer: LoaderDealer) -> None:
        if lookups.is_skipping_batches():
            raise ValueError(
                "leave out skip_first_batches: load_state already puts this loader in its "
                "place, and loader.batch_sampler.seek(step) moves it without reading"
            )

    def note_pass(self, plan: Plan) -> None:
        if hasattr(self._dataset, "set_epoch"):  # as accelerate's own loader does
            self._dataset.set_epoch(plan.start.epoch)


class PreparedLoader(DataLoader[Any]):
    """Places batches on the device, and tells the Accelerator which is last and what is padding."""

    _is_accelerate_prepared = True
    _given_host: Prepared

    @property
    def batch_size(self) -> int | None:
        """One process's rows in a batch, or None if they vary."""
        size, accelerator = self._dealer.batching.batch_size, self._given_host.accelerator
        if size and accelerator.split_batches and lookups.is_accelerate_asking():
            return size * int(accelerator.num_processes)  # It divides that for DeepSpeed's "auto".
        return size

    @batch_size.setter
    def batch_size(self, placeholder: object) -> None:
        """Only torch's constructor gets this far."""

    @property
    def total_batch_size(self) -> int | None:
        """The global batch size, or None for token batches."""
        return self.batch_size and self.batch_size * self.sampler.num_replicas

    @property
    def total_dataset_length(self) -> int:
        """The samples in an epoch."""
        return self._dealer.run.order.size

    def peek(self) -> Any:
        """The batch that the loop gets next, on the device. It moves nothing."""
        return _placed(super().peek(), self._given_host.accelerator)

    def __iter__(self) -> LoaderIterator:  # type: ignore[override]
        return _PreparedIterator(self, self._given_host.accelerator, self._dealer, self._begin)


def build(cls: type[_Loader], host: Prepared, template: Any, batches: BaseBatchSampler) -> _Loader:
    """A loader with `template`'s dataset and workers, over `batches`."""
    settings = {name: getattr(template, name) for name in _WORKER_SETTINGS}
    settings["seed_samples"] = isinstance(template, DataLoader) and template.seed_samples
    settings["device"] = dealer_of(template).device if isinstance(template, DataLoader) else None
    # Of our loader, plain `prepare` may have kept only the batch sampler.
    links = template, template.batch_sampler, getattr(template.batch_sampler, "batch_sampler", None)
    ours = (dealer_of(link) for link in links if isinstance(link, Hosted))
    settings["read_ahead"] = next((dealer.read_ahead for dealer in ours), None)
    loader = cls(template.dataset, batch_sampler=host.take(batches), **settings)
    vars(loader).update(_given_host=host)  # a public argument would be permanent
    return loader


def forget(accelerator: Accelerator, loader: object) -> None:
    """Takes a loader that was prepared only to look at out of the Accelerator's checkpoints."""
    prepared = accelerator._dataloaders  # noqa: SLF001 (it has no public way out)
    prepared[:] = [other for other in prepared if other is not loader]


def _data_parallel(accelerator: Accelerator) -> Shard:
    """From what accelerate deals this process of a stand-in. Only it knows every mesh's rules."""
    size = accelerator.num_processes
    stand_in = torch.utils.data.DataLoader(range(size), size if accelerator.split_batches else 1)  # type: ignore[arg-type, var-annotated]
    prepared = accelerator.prepare_data_loader(stand_in)
    forget(accelerator, prepared)
    batches = list(prepared.batch_sampler)
    replicas, rank = size // sum(map(len, batches)), batches[0][0] // len(batches[0])
    peers = 1
    if accelerator.distributed_type == DistributedType.DEEPSPEED and not lookups.meshes():
        # AutoTP gets its mesh only when the model is prepared.
        config = accelerator.state.deepspeed_plugin.deepspeed_config
        peers = max(int(config.get("tensor_parallel", {}).get("autotp_size", 1)), 1)
    return Shard(replicas // peers, rank // peers)


class _Status:
    """All that accelerate's GradientState reads from its active loader."""

    end_of_dataloader = False
    remainder = 0


class _PreparedIterator(LoaderIterator):
    """Unlike accelerate's it does not read a batch ahead, so the saved position is exact."""

    _leave: Any = None

    def __init__(self, loader: PreparedLoader, accelerator: Accelerator, *others: Any) -> None:
        super().__init__(loader, *others)
        self._accelerator, self._status = accelerator, _Status()

    def __next__(self) -> Any:
        accelerator, status = self._accelerator, self._status
        if accelerator.distributed_type == DistributedType.XLA:
            # XLA runs a step's graph only when told to, which its own loader does here. That loader
            # also reads ahead, which would spoil the saved position.
            importlib.import_module("torch_xla.core.xla_model").mark_step()
        try:
            batch = super().__next__()
        except StopIteration:
            if self._leave is not None:
                self._leave()
            raise
        if self._leave is None or not self._leave.alive:
            state = accelerator.gradient_state
            state._add_dataloader(status)  # noqa: SLF001 (as accelerate's own loader does)
            # Also when the pass is abandoned, or it would hide the end of an enclosing one.
            self._leave = weakref.finalize(self, state._remove_dataloader, status)  # noqa: SLF001 (likewise)
            self._leave.atexit = False
        assert self._pass is not None
        status.end_of_dataloader, at = self._pass.finished, (self._pass.plan, self._pass.steps - 1)
        gathering.STEPS[status] = lambda: at
        if status.end_of_dataloader:
            status.remainder = gathering.rows_to_keep(self._pass.plan, self._dealer.run.topology)
        return _placed(batch, accelerator)


def _placed(batch: Any, accelerator: Accelerator) -> Any:
    if not accelerator.device_placement and accelerator.distributed_type != DistributedType.XLA:
        return batch
    return send_to_device(batch, accelerator.device, non_blocking=accelerator.non_blocking)
