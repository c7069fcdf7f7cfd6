"""Warnings of passes that are legal, but are probably not what the loop means."""

from collections.abc import Callable
from typing import cast

from shardeck._base.checks import warn
from shardeck._plans.base import Plan
from shardeck._plans.scheduled import ScheduledPlan
from shardeck._run.cursor import Cursor

# One restart is a peek at a batch. More is a loop that leaves early.
_RESTARTS_BEFORE_WARNING = 2

#: What checks a pass that starts in the same epoch as the last: `run_repeats` or `epoch_repeats`.
IfRepeated = Callable[["PassWarnings", Cursor, Plan], None]


class PassWarnings:
    """Looks at a cursor before each pass, and never moves it."""

    def __init__(self) -> None:
        self._start_token: object = None
        self._restarts = 0
        self._warned = False

    def before_pass(self, cursor: Cursor, plan: Plan, if_repeated: IfRepeated) -> None:
        layout, start = plan.layout, plan.start
        if layout.tail == "drop" and not start.offset and not plan.has_step(0):
            warn(
                f"the epoch is empty: with drop_last=True, {plan.order.size} samples do not "
                f"fill one step on {layout.replicas} ranks"
            )
        loaded = cursor.resuming
        if plan.order.renumbered and loaded and start.epoch > loaded.epoch + loaded.finished:
            warn(
                f"under this epoch_size the loaded state stands in epoch {loaded.epoch}, so epoch "
                f"{start.epoch} skips data: start the epoch loop at the sampler's `epoch`"
            )
        self._warn_of_peek_at_the_end(cursor, plan)
        again = cursor.current is not None and start.epoch == cursor.start.epoch
        is_restart = again and not cursor.finished and cursor.requested is None
        earlier = self._restarts if cursor.start_token is self._start_token else 0
        self._start_token, self._restarts = cursor.start_token, earlier + 1 if is_restart else 0
        if again:
            if_repeated(self, cursor, plan)

    def _warn_of_peek_at_the_end(self, cursor: Cursor, plan: Plan) -> None:
        last = cursor.current
        if last is None or last.exhausted or last.taken != 1 or cursor.requested is not None:
            return
        # A whole epoch of one batch in one process is full-batch training, by `next(iter(...))`.
        could_part_ranks = last.plan.start.offset or plan.layout.replicas > 1
        if could_part_ranks and plan.start.epoch > last.plan.start.epoch and not self._warned:
            self._warned = True
            warn(
                f"epoch {last.plan.start.epoch} had one batch left, and one was read, so epoch "
                f"{plan.start.epoch} starts. If that was only a look at a batch, it is never "
                "trained on, and ranks that did not look are an epoch behind: use loader.peek()"
            )

    def run_repeats(self, cursor: Cursor, plan: Plan) -> None:
        last = cursor.current
        if last is None or last.is_under_way or not plan.has_step(0):
            return
        if last.taken > 1 or self._restarts >= _RESTARTS_BEFORE_WARNING:
            update = cast(ScheduledPlan, plan).update_of(0)
            warn(
                f"the last pass ended at step {last.taken}, and the run now starts over from "
                f"update {update.number}. To go on instead, keep one iterator, or "
                "first call load_state_dict(state_dict())"
            )

    def epoch_repeats(self, cursor: Cursor, plan: Plan) -> None:
        advice = "Call set_epoch before each epoch to get a new one."
        was_resumed = cursor.start == cursor.loaded and plan.start[:2] < cursor.start[:2]
        if cursor.finished and cursor.requested is None:
            problem = "is being served again"
        elif self._restarts >= _RESTARTS_BEFORE_WARNING:
            problem = "keeps being abandoned and restarted"
        elif was_resumed and not cursor.epochs.moves_on:
            problem = "was resumed and read to its end, and now starts over"
            advice = "Workers that prefetch can do that in a peek: use shardeck.DataLoader."
        else:
            return
        if plan.order.shuffled and not self._warned:
            self._warned = True
            warn(f"epoch {plan.start.epoch} {problem}, in the same order. {advice}")
