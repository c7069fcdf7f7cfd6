"""Lightning's Trainer and Fabric."""

from contextlib import AbstractContextManager
from typing import Any

from shardeck._base.topology import Shard, Topology
from shardeck._hosts import fit_loop
from shardeck._hosts.fit_loop import TRAINER_LOOPS
from shardeck._hosts.stack import NEAR, callers
from shardeck._plans.layout import Layout
from shardeck._run.host import Host
from shardeck._run.reader import LoaderReader, Reader

PACKAGES = ("lightning", "pytorch_lightning", "lightning_fabric")
_FABRIC = ("lightning.fabric", "lightning_fabric")


class Lightning(Host):
    def shard(self, topology: Topology) -> Shard:
        for frame in callers(*TRAINER_LOOPS):
            if trainer := getattr(frame.f_locals.get("self"), "trainer", None):
                _adopt(topology, trainer.strategy)
                break
        return topology.resolve()

    def length(self, reader: Reader) -> int:
        batching = reader.feed.batching
        varies = batching.samples.shuffled and not batching.has_fixed_length
        if varies and any(f.f_code.co_name == "setup_data" for f in callers(*TRAINER_LOOPS)):
            raise ValueError(
                "Lightning counts batches before it sets the epoch, but the number of shuffled "
                f"{batching.noun} varies by epoch: pass steps_per_epoch to the batch sampler, or "
                "for evaluation give its sampler shuffle=False"
            )
        return super().length(reader)

    def set_epoch(self, reader: Reader, epoch: int) -> None:
        frames = [frame.f_code.co_name for frame in callers(*_FABRIC, depth=NEAR)]
        if frames[:2] == ["_set_sampler_epoch", "__iter__"]:  # Fabric's own count of passes
            reader.stream.follow(id(reader), epoch)
        else:
            super().set_epoch(reader, epoch)

    def note_iterator_load(self) -> None:
        fit_loop.warn_of_foreign_resume()

    def note_inspection(self, reader: LoaderReader) -> None:
        # Fabric's topology can be seen only while it sets up a loader.
        for frame in callers(*_FABRIC, depth=2):
            if frame.f_code.co_name == "_requires_distributed_sampler":
                return _adopt(reader.stream.topology, frame.f_locals["self"].strategy)

    def before_pass(self, reader: LoaderReader) -> bool:
        return fit_loop.follow(reader)

    def untrained_steps(self, reader: LoaderReader) -> int:
        return int(fit_loop.is_saving_mid_batch(reader))

    def loading(self, reader: Reader) -> AbstractContextManager[None]:
        return fit_loop.loading(reader)


class Prediction(Lightning):
    """`Trainer.predict`, which would return padding as predictions."""

    def layout(self, reader: Reader) -> Layout:
        return super().layout(reader).without_padding()


def _adopt(topology: Topology, strategy: Any) -> None:
    parallel = getattr(strategy, "distributed_sampler_kwargs", None)
    if parallel is None:  # one device, perhaps after a distributed run in the same process
        topology.adopt(1, 0, is_binding=False)
    else:
        topology.adopt(parallel["num_replicas"], parallel["rank"], is_binding=True)


def unwrap_prediction_batches(batch_sampler: Any) -> Any:
    """The batch sampler inside the wrapper with which `Trainer.predict` records indices."""
    if type(batch_sampler).__name__ == "_IndexBatchSamplerWrapper":
        return batch_sampler._batch_sampler  # noqa: SLF001 (it has no public way in)
    return batch_sampler
