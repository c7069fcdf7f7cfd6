"""Batch samplers: random-access lists of one rank's batches."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal

import torch.utils.data
from numpy.typing import ArrayLike

from shardeck._base import checks
from shardeck._base.checks import show
from shardeck._hosts import lightning
from shardeck._torch.iterator import iterate
from shardeck._plans.tokens import TokenBatches
from shardeck._plans.passes import Layout, tail_of
from shardeck._run.progress import Progress
from shardeck._torch.samplers.base import Sampler
from shardeck._torch.samplers.distributed import DistributedSampler
from shardeck._torch.source import Source


class BatchSource(Source):
    """What both batch samplers share."""

    sampler: Sampler
    #: While our loader creates torch's iterator: the batches of the pass that the loader counts.
    _lent: Iterator[list[int]] | None = None

    def __iter__(self) -> Iterator[list[int]]:
        return iterate(self) if self._lent is None else self._lent

    def __getitem__(self, step: int) -> list[int]:
        """This rank's batch at a step of the whole epoch."""
        plan, step = self._whole_epoch(), checks.whole("step", step)
        if step < 0 or not plan.has_step(min(step, checks.MAX_SIZE)):
            step = checks.subscript("step", step, plan.steps)
        return plan.batch(step)

    def seek(self, step: int) -> None:
        """Starts the next pass at a step of the whole epoch."""
        layout, step = self._layout(), checks.whole("step", step)
        # With pad=False the first rank takes the most steps, and all must accept the same ones.
        plan = self._whole_epoch(layout._replace(rank=0))
        if step < 0 or (step and not plan.has_step(min(step - 1, checks.MAX_SIZE))):
            raise IndexError(f"step {show(step)} is out of range for {plan.steps} steps")
        self.sampler._cursors.seek(plan.place_after(step))

    def locate(self, index: int) -> list[tuple[int, int]]:
        """The `(step, rank)` pairs that see a sample in this epoch, as padding too."""
        size = self.sampler._order.dataset_size
        return self._whole_epoch().locate(checks.subscript("index", index, size, from_end=False))

    @property
    def _root(self) -> Sampler:
        return self.sampler

    def _runs(self, progress: Progress) -> Iterator[Iterable[list[int]]]:
        for batch in progress.plan.batches():
            progress.steps += 1
            yield (batch,)


def _check_sampler(sampler: object) -> Sampler:
    if not isinstance(sampler, Sampler):
        raise TypeError(
            f"sampler must be a shardeck sampler, got {show(sampler)}. If a framework put it "
            "there, use shardeck.DataLoader, which frameworks leave alone"
        )
    refuse_own_iteration(sampler, Sampler)
    return sampler


def refuse_own_iteration(source: Source, base: type[Sampler | BatchSource]) -> None:
    if type(source).__iter__ is not base.__iter__:  # type: ignore[attr-defined]
        raise TypeError(
            f"{type(source).__name__} overrides __iter__, which would be ignored here, since "
            "batches are computed from positions: use torch's DataLoader"
        )


class DistributedBatchSampler(BatchSource, torch.utils.data.BatchSampler):
    """Deals whole batches, so that a global batch is the same for every W x B of equal product.

    Every rank takes equally many steps. The last step is cut evenly, with fewer repeats than there
    are ranks.

    Args:
        sampler: Any shardeck sampler. The two share one epoch and position.
        batch_size: Samples in one rank's batch.
        drop_last: Drop the last step if it is incomplete.
        full_batches: Pad the last step to `batch_size` on every rank.
    """

    sampler: Sampler
    #: Set for accelerate, which drops padding by cutting the end off a gathered step.
    _padding_last = False

    def __init__(
        self,
        sampler: Sampler,
        batch_size: int,
        drop_last: bool = False,
        *,
        full_batches: bool = False,
    ) -> None:
        given: Any = sampler
        # Lightning swaps one in for `overfit_batches`.
        self._was_sequential = type(given) is torch.utils.data.SequentialSampler
        if self._was_sequential:
            sampler = DistributedSampler(given.data_source, shuffle=False)
        self.sampler = _check_sampler(sampler)
        self.batch_size = checks.integer("batch_size", batch_size, 1)
        self.drop_last = checks.flag("drop_last", drop_last, may_be_none=True) or sampler.drop_last
        self.full_batches = checks.flag("full_batches", full_batches)
        tail_of(drop_last=self.drop_last, pad=sampler.pad, full_batches=self.full_batches)

    def _layout(self) -> Layout:
        layout = self.sampler._batch_layout(self.batch_size, self.drop_last, self.full_batches)
        return layout.with_padding_last() if self._padding_last else layout


class TokenBatchSampler(BatchSource, torch.utils.data.Sampler[list[int]]):
    """Batches of varying size under a token budget, the same list for any number of ranks.

    Every rank takes equally many steps; the last step is padded with repeated batches.

    Args:
        sampler: Any shardeck sampler. It supplies the order, the topology and the tail flags.
        lengths: Each sample's tokens, as an array or memory map. They are read when needed.
        max_tokens: The most that one rank's batch may cost.
        cost: "padded" is longest x rows. "sum" is total tokens, for packed sequences.
        steps_per_epoch: Fixes `len()`, by cutting the epoch short or repeating its first batches.
            Without it, `len()` takes a pass over the lengths and varies by epoch.
    """

    # It has no `batch_size`: frameworks take that attribute to mean that they can rebuild it.
    def __init__(
        self,
        sampler: Sampler,
        lengths: ArrayLike,
        max_tokens: int,
        *,
        cost: Literal["padded", "sum"] = "padded",
        steps_per_epoch: int | None = None,
    ) -> None:
        self.sampler = _check_sampler(sampler)
        self._order = TokenBatches(sampler._order, lengths, max_tokens, cost, steps_per_epoch)
        if steps_per_epoch is not None and not sampler.pad:
            raise ValueError(
                f"pad=False gives each sample exactly once, so steps_per_epoch={steps_per_epoch} "
                "cannot apply"
            )

    def _check_length_can_be_kept(self) -> None:
        if self._order.steps_per_epoch is None and self.sampler.shuffle:
            lightning.refuse_varying_length()

    @property
    def _dealt_order(self) -> TokenBatches:
        if self._order.samples is not self.sampler._order:
            self._order = self._order.replace(samples=self.sampler._order)
        return self._order

    def _layout(self) -> Layout:
        return self.sampler._layout()
