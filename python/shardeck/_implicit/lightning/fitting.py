"""What a Trainer's fit loop asks of a run of either kind."""

import sys
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

from shardeck._implicit.lightning import counts, fit_loop
from shardeck._implicit.lightning.fit import Fit, fit_of, note_setup
from shardeck._implicit.lightning.fit_loop import Training
from shardeck._implicit.lightning.host import Lightning, is_setting_up
from shardeck._implicit.lightning.trails import TRAILS, Trail, Trial
from shardeck._plans import Plan
from shardeck._run import Dealer, LoaderDealer, Pass


class Fitting(Lightning):
    _fetching: Training | None = None

    def length(self, dealer: Dealer) -> int:
        steps = super().length(dealer)
        if is_setting_up() and (training := fit_loop.calling(dealer, "setup_data", sys.maxsize)):
            note_setup(training.loop)
        return steps

    def loading(self, dealer: Dealer) -> AbstractContextManager[None]:
        """The first epoch loads a checkpoint's state again, and knows whether it must fit."""
        is_early = fit_loop.calling(dealer, "_load_combined_loader_states") is not None
        return suppress(ValueError) if is_early and dealer.in_loader else nullcontext()

    def set_epoch(self, dealer: Dealer, epoch: int) -> None:
        if (training := fit_loop.calling(dealer, "on_advance_start")) is None:
            return super().set_epoch(dealer, epoch)
        fit = fit_of(loop := training.loop)
        # The dealer is the sampler's, and only the loader's knows the kind of run.
        host, fit.has_begun = self.over(training.dealer), True
        loop._combined_loader_states_to_load = []  # noqa: SLF001 (or a later fit would load them)
        has_trained = training.batches.total.processed > fit.batches.total.processed
        if has_trained and training.slot in fit.passes:
            last, trail = fit.passes[training.slot]
            training.dealer.run.follow_seed(last.run.order.seed)  # as a checkpoint's
            return host.begin_later_epoch(training, last, trail)
        if fit.is_over and not fit.count:
            counts.leave_epoch(loop)
        host.begin_first_epoch(fit, training)

    @abstractmethod
    def begin_first_epoch(self, fit: Fit, training: Training) -> None:
        """Puts the loader where the fit goes on from, and Lightning's count with it."""

    @abstractmethod
    def begin_later_epoch(self, training: Training, last: Dealer, trail: Trail) -> None:
        """`last` made the latest pass, though Lightning may have built a new loader since."""

    def before_pass(self, dealer: LoaderDealer) -> bool:
        self._fetching = training = fit_loop.fetching(dealer)
        trial = TRAILS.get(dealer.run)
        if training and isinstance(trial, Trial) and not fit_of(training.loop).is_trial:
            dealer.seek(trial.position)  # The Tuner has run in a hook.
        return super().before_pass(dealer)

    def note_pass(self, plan: Plan) -> None:
        if (training := self._fetching) and (pass_ := training.dealer.cursor.current):
            fit_of(training.loop).note_pass(training, pass_)

    def open(self, dealer: Dealer) -> tuple[Pass, Iterator[Iterable[Any]]]:
        pass_, chunks = super().open(dealer)
        if training := fit_loop.fetching(dealer):
            fit_of(training.loop).note_pass(training, pass_)
        return pass_, chunks

    def untrained_steps(self, dealer: LoaderDealer) -> int:
        """A checkpoint that is saved after an error or Ctrl-C has a batch fetched but untrained."""
        training = fit_loop.calling(dealer, "on_save_checkpoint")
        if training is None or training.batches.current.ready <= training.counted:
            return 0
        return training.is_alone or training.goes_round or training.counted < len(training.loader)
