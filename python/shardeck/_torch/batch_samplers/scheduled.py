"""The batch sampler for a run counted in optimizer updates."""

from collections.abc import Sequence
from typing import cast

import torch.utils.data

from shardeck._base import show, warn
from shardeck._corpus import DocumentSpan, documents_in
from shardeck._plans import BatchSchedule, Scheduled
from shardeck._sources import Draws
from shardeck._torch.batch_samplers.base import BaseBatchSampler, order_of
from shardeck._torch.samplers.base import Sampler


class ScheduledBatchSampler(BaseBatchSampler, torch.utils.data.Sampler[list[int]]):
    """A whole run's batches in one pass, under a global batch size that may change.

    The sampler's epochs lie end to end and each update takes the next samples, so no batch is short
    or padded, and an update's samples do not depend on the ranks or the batch size. A resume may
    change those two, `num_updates`, and the schedule that lies ahead.

    Args:
        sampler: Any shardeck sampler. It supplies the order and the topology.
        batch_size: Samples in one rank's batch. An update is as many batches as it takes; with
            None, it is one.
        global_batch_size: Samples in an update: a number, a list of `(first update, size)` or a
            `BatchSchedule`. Each size must be a multiple of ranks x `batch_size`.
        num_updates: The length of the run, skipped updates included.
    """

    def __init__(
        self,
        sampler: Sampler,
        batch_size: int | None,
        global_batch_size: int | Sequence[Sequence[int]] | BatchSchedule,
        num_updates: int,
    ) -> None:
        run = Scheduled(order_of(sampler), batch_size, global_batch_size, num_updates)
        if late := run.order.unreached_phases(run.end):
            warn(
                f"the mixture's weights change at {late[0]}, which this run of {run.end:,} samples "
                "never reaches. Positions count samples: place them with the batch schedule's "
                "samples_before(update)"
            )
        self._read(sampler, run)

    def skip(self, updates: range | int | list[int] | list[range]) -> None:
        """Leaves updates out. Later ones keep their numbers and their samples.

        Call it on every rank: before or after a load, or inside the loop. Updates that are already
        past are skipped if the run is rolled back to before them. A skip of the update under way
        drops its rest, so zero the gradients.
        """
        self._dealer.skip(updates)

    def seek(
        self, step: int | None = None, *, update: int | None = None, samples: int | None = None
    ) -> None:
        """Moves to a step, or else to an update's start as `DataLoader.seek` does."""
        if step is None:
            self._dealer.seek_update(update, samples)
        elif update is None and samples is None:
            super().seek(step)
        else:
            raise TypeError(f"pass only one of step, update and samples, got step={show(step)} too")

    def samples_of(self, update: int) -> list[int]:
        """All ranks' indices in an update, in order. For a skipped one, those left out."""
        run = cast(Scheduled, self._dealer.batching)
        positions, gives_laps = run.positions_in(update), self._dealer.run.gives_laps
        return Draws(
            run.indices(positions), run.order.laps(positions) if gives_laps else None
        ).as_list()

    def documents_of(self, update: int) -> list[DocumentSpan]:
        """The documents in all ranks' sequences of an update, in order, even in an earlier stage.

        Each is a named tuple of `source`, `document`, `start`, `stop`, `file` and `row`: tokens
        `start` to `stop` of the source's document, which is that row of that file.
        """
        run, known = cast(Scheduled, self._dealer.batching), self._dealer.run.data
        if not known:
            raise ValueError(
                "documents_of needs a run that reads shardeck.Sequences: build the sampler on them"
            )
        run = run.over(run.order.with_past())
        positions = run.positions_in(update)
        draws = list(
            zip(run.indices(positions).tolist(), run.order.laps(positions).tolist(), strict=True)
        )
        return list(documents_in(draws, run.order, known.known, known.sources))
