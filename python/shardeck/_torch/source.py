"""What samplers and batch samplers share: planning a pass, and saving and loading its state."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from shardeck._plans import passes as _passes
from shardeck._base import checks, codec
from shardeck._base.checks import warn
from shardeck._run.cursor import Cursor
from shardeck._hosts import accelerate, lightning
from shardeck._orders.base import Order
from shardeck._plans.tokens import TokenBatches
from shardeck._plans.passes import Layout, Pass
from shardeck._run.progress import Progress, worth_keeping
from shardeck._base.codec import Place

if TYPE_CHECKING:
    from shardeck._torch.samplers.base import Sampler


class Source:
    """A stream of samples or batches. Its epoch and position live in its sampler's cursors."""

    #: Recent passes through this object, for `gather`.
    _recent: Sequence[Progress] = ()

    @property
    @abstractmethod
    def _root(self) -> Sampler:
        """The sampler at the bottom."""

    @property
    def _dealt_order(self) -> Order | TokenBatches:
        return self._root._order

    @abstractmethod
    def _layout(self) -> Layout: ...

    @abstractmethod
    def _runs(self, progress: Progress) -> Iterator[Iterable[Any]]:
        """The pass's items, a few at a time, counted into `progress` as they go."""

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch, and so the order, of the next pass."""
        epoch = self._root._order.check_epoch(epoch)
        if lightning.is_fabric_counting():
            self._root._cursors.own.follow(id(self), epoch)
        elif not accelerate.is_counting(self._root):
            self._root._cursors.set_epoch(epoch)

    @property
    def remaining(self) -> int:
        """How many items the next pass yields: fewer than `len()` after a load."""
        return self._plan(self._layout(), self._root._cursors.own.upcoming()).steps

    def state_dict(self, *, consumed_samples: int | None = None) -> dict[str, Any]:
        """The epoch and global position, to be loaded under any number of ranks.

        This counts what has been handed out, which runs ahead of a loader that prefetches. Then
        pass `consumed_samples`: how many samples this rank has used in the current pass.
        """
        return self._save(self._root._cursors.own, consumed_samples)

    def load_state_dict(self, state_dict: dict[str, Any], *, remix: bool = False) -> None:
        """Makes the next pass continue a saved one. State of another order is refused.

        With `remix=True`, a mixture may have other weights, and more sources, than were saved.
        """
        order = self._dealt_order
        # Room for a long history of remixes, but not for a state that takes minutes to parse.
        place, saved = codec.read(state_dict, 2**20 + 1024 * len(order.json))
        self._root._order, place = order.restore(saved, place, checks.flag("remix", remix))
        self._root._cursors.load(place)

    def _save(self, cursor: Cursor, consumed_samples: int | None = None) -> dict[str, Any]:
        place = cursor.describing()
        if isinstance(place, Progress):
            if consumed_samples is None:
                place = place.place
            else:
                place = place.plan.place_after(place.plan.steps_for(consumed_samples, place.taken))
        elif consumed_samples is not None and checks.whole("consumed_samples", consumed_samples):
            raise ValueError(f"consumed_samples is {consumed_samples}, but no pass is under way")
        return self._write(place)

    def _write(self, place: Place) -> dict[str, Any]:
        _passes.check_unit(self._dealt_order, place)
        return codec.write(place, self._dealt_order.json)

    def _plan(self, layout: Layout, start: Place) -> Pass:
        self._root._check_data_unchanged()
        self._root._order.check_epoch(start.epoch)
        return _passes.plan(self._dealt_order, layout, start)

    def _whole_epoch(self, layout: Layout | None = None) -> Pass:
        return self._plan(layout or self._layout(), Place(self._root.epoch))

    def _find_wrapper(self) -> accelerate.Wrapper | None:
        lightning.share_topology(self._root._topology)
        return accelerate.find_wrapper(self._root, self)

    def _check_length_can_be_kept(self) -> None:
        """Raises if the length varies by epoch, and the caller would take it for every epoch's."""

    def __len__(self) -> int:
        """A whole epoch, also after a load."""
        self._check_length_can_be_kept()
        wrapper = self._find_wrapper()
        if wrapper is not None and wrapper.reshards:
            return wrapper.length(self._whole_epoch(wrapper.layout()))
        return self._whole_epoch().steps

    def _begin(self, layout: Layout, cursor: Cursor) -> Progress:
        plan = self._plan(layout, cursor.upcoming())
        if layout.tail == "drop" and not plan.start.position and not plan.has_step(0):
            warn(
                f"the epoch is empty: with drop_last=True, {plan.samples.size} samples do not "
                f"fill one step on {layout.replicas} ranks"
            )
        progress = cursor.begin(plan)
        for source in (self,) if self is self._root else (self, self._root):
            source._recent = [*worth_keeping(source._recent), progress]
        return progress

    def _open(self) -> tuple[Progress, Iterator[Iterable[Any]]]:
        """Begins a pass. Its iterator calls this at the first `next`."""
        wrapper = self._find_wrapper()
        if wrapper is not None:
            return wrapper.open()
        progress = self._begin(self._layout(), self._root._cursors.own)
        return progress, self._runs(progress)
