"""What samplers and batch samplers share: their settings, their state and their iterator."""

import itertools
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import Any, cast

from shardeck._base import checks, show
from shardeck._implicit import (
    Host,
    Hosted,
    consumer_of,
    dataset_being_loaded,
    find_host,
    host_of,
    note_type_check,
)
from shardeck._plans import Plan
from shardeck._run import DIRECT, Dealer, Pass
from shardeck._sources import source_of
from shardeck._torch.collectives.agreement import check_pass, saves_nothing


class Dealt(Hosted):
    """A sampler, a batch sampler or a loader."""

    _given_host: Host | None = None

    def _host(self) -> Host:
        return self._given_host or find_host(self._dealer)

    def _whole_epoch(self) -> Plan:
        return self._dealer.whole_epoch(self._host().layout(self._dealer))

    def __len__(self) -> int:
        """This rank's items in a whole epoch, also after a load."""
        return self._host().length(self._dealer)

    @property
    def remaining(self) -> int:
        """How many items the next pass yields: fewer than `len()` after a load."""
        return self._dealer.upcoming(self._host().layout(self._dealer)).steps


class AnySampler(Dealt):
    """A sampler or a batch sampler."""

    #: Plain attributes, as torch's are, whose new values go through `_apply`.
    _settings: tuple[str, ...] = ()

    def _class(self) -> type:
        note_type_check(self)
        return type(self)

    # `isinstance` reads this.
    __class__ = property(_class, vars(object)["__class__"].__set__)

    def __setattr__(self, name: str, value: Any) -> None:
        if "_dealer" in vars(self) and name not in self._settings:
            checks.refuse_if_ignored(self, name, value)
        elif "_dealer" in vars(self):
            is_change = name != "dataset" and value != getattr(self, name)
            if is_change and any(pass_.is_under_way for pass_ in self._dealer.recent):
                raise RuntimeError(
                    f"cannot set {name} to {show(value)} while a pass is under way, since its "
                    "batches are planned: leave the loop and drop its iterator first, or use a "
                    "ScheduledBatchSampler for a batch size that changes"
                )
            self._apply(name, value)
        super().__setattr__(name, value)

    def _apply(self, name: str, value: Any) -> None: ...

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch, and so the order, of the next pass."""
        self._host().set_epoch(self._dealer, self._dealer.run.order.check_epoch(epoch))

    def state_dict(self, *, consumed_samples: int | None = None) -> dict[str, Any]:
        """The epoch and global position, to be loaded under any number of ranks.

        It leaves out what the workers of torch's loader have only prefetched. Under anything else
        that reads ahead, pass `consumed_samples`: how many this rank has used in the current pass.
        """
        if saves_nothing(self):
            return {}
        return self._dealer.state_at(self._dealer.position(consumed_samples))

    def load_state_dict(self, state_dict: dict[str, Any], *, remix: bool = False) -> None:
        """Continues a saved pass: in the running loop, or else in the next one.

        State of another order is refused. With `remix=True`, a mixture may have other weights and
        sources than were saved.
        """
        with self._host().loading(self._dealer):
            self._dealer.load(state_dict, remix)


def refuse_own_iteration(sampler: AnySampler, base: type[AnySampler]) -> None:
    if type(sampler).__iter__ is not base.__iter__:  # type: ignore[attr-defined]
        raise TypeError(
            f"{type(sampler).__name__} overrides __iter__, which would be ignored here, since "
            "batches are computed from positions: use torch's DataLoader"
        )


class _Failure(Iterator[Any]):
    """Raises for ever. Were the supply to raise, a later `next` would look like the epoch's end."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __next__(self) -> Any:
        raise self._error


class _Supply:
    """Supplies the iterator's chunks. It does not point back, so neither waits for the GC."""

    def __init__(self, sampler: AnySampler, dealer: Dealer) -> None:
        self.sampler, self.dealer = sampler, dealer
        self.pass_: Pass | None = None
        self.moves = 0
        self.was_loaded = self.is_spent = False

    def chunks(self) -> Iterator[Iterable[Any]]:
        # Held here, since at exit the module's names are gone before this generator is closed.
        dealer, run, is_finalizing = self.dealer, self.dealer.run, sys.is_finalizing
        try:
            while self.pass_ is None:
                if self.was_loaded and dealer.cursor.upcoming().finished:
                    # A resuming loader throws this iterator away for a new one, which is empty too.
                    return
                pass_, chunks = host_of(self.sampler).open(dealer)
                self.pass_, self.moves = pass_, run.moves
                try:
                    if pass_.consumer is DIRECT:  # unless the host knows better
                        pass_.consumer = consumer_of(self.sampler)
                    dealer.check_stand_ins(pools := source_of(dataset_being_loaded()).pools())
                    pass_.may_replace = bool(pools)
                    check_pass(self.sampler, pass_)
                    for chunk in chunks:
                        run.return_to(pass_, by_loader=False)
                        yield chunk
                        if self.pass_ is None or self.moves != run.moves:
                            break
                    else:
                        pass_.exhausted = True
                        run.return_to(pass_, by_loader=False)
                finally:
                    if not is_finalizing():
                        run.close(pass_)
                if self.pass_ is not None and not pass_.exhausted:
                    if pass_.is_ahead:
                        raise RuntimeError(
                            "a load, seek or skip came in mid-loop, but this loader's prefetched "
                            "batches would still arrive first: leave the loop and start a new "
                            "one, or use shardeck.DataLoader"
                        )
                    self.pass_ = None  # a load or seek came in mid-pass
                    if dealer.cursor.was_moved_to_an_end:
                        return
        except (Exception, KeyboardInterrupt) as error:
            self.is_spent = True
            yield _Failure(error)
        finally:
            self.is_spent = True


class _OneAtATime(Iterator[Iterator[Any]]):
    """Refuses threads that want a chunk at once. `chain` would crash, or drop a chunk."""

    def __init__(self, chunks: Iterator[Iterable[Any]]) -> None:
        self._chunks, self._lock = chunks, threading.Lock()
        self._latest: Iterator[Any] = iter(())
        self._failure: _Failure | None = None

    def __next__(self) -> Iterator[Any]:
        if self._lock.acquire(blocking=False):
            try:
                # If the latest chunk is not spent, another thread has yet to hand it to `chain`.
                if self._failure is None and next(self._latest, None) is None:
                    self._latest = iter(next(self._chunks))
                    return self._latest
            finally:
                self._lock.release()
        message = "several threads are reading one iterator of a sampler: put a lock around next()"
        self._failure = _Failure(RuntimeError(message))
        return self._failure


class PassIterator(itertools.chain[Any]):
    """Takes its epoch and start at the first `next`, because torch makes spare iterators.

    It inherits `next` from `itertools.chain`, so no Python runs between two samples.
    """

    _supply: _Supply

    @classmethod
    def over(cls, sampler: AnySampler, dealer: Dealer) -> "PassIterator":
        supply = _Supply(sampler, dealer)
        iterator = cast(PassIterator, cls.from_iterable(_OneAtATime(supply.chunks())))
        vars(iterator).update(_supply=supply)
        return iterator

    def state_dict(self) -> dict[str, Any]:
        """The position after what this iterator has yielded."""
        supply, dealer = self._supply, self._supply.dealer
        if supply.pass_ is None or (supply.moves != dealer.run.moves and not supply.is_spent):
            return dealer.state_at(dealer.next_start())
        return dealer.state_at(supply.pass_.position_handed_out)

    def load_state_dict(self, state_dict: dict[str, Any], *, remix: bool = False) -> None:
        """Loads the state into the sampler, and continues from there."""
        supply = self._supply
        if supply.is_spent:
            raise RuntimeError("this iterator has ended: load the state into a new one")
        supply.sampler.load_state_dict(state_dict, remix=remix)
        if supply.pass_ is not None:
            supply.pass_.take_back_chunk()
        supply.pass_, supply.was_loaded = None, True
