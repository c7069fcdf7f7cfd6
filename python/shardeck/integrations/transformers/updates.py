"""A run counted in updates, under a Trainer that has one accumulation for all of them."""

import copy
from typing import Any, cast

import transformers

from shardeck._implicit import Hosted, dealer_of, layout_of
from shardeck._plans import ScheduledPlan


def is_over(loader: Hosted) -> bool:
    """Skips make that sooner than the Trainer expects."""
    dealer = dealer_of(loader)
    return dealer.scheduled is not None and dealer.position().finished


def planned(loader: Hosted, args: Any, batches: Any, turns: int) -> tuple[Any, Any]:
    """The arguments and batches from which the Trainer plans. A scheduled run is one epoch.

    Skipped updates count, so that the learning rates do not depend on when a skip became known.
    """
    if (run := dealer_of(loader).scheduled) is None:
        return args, batches
    if args.max_steps > (num_updates := run.num_updates):
        raise ValueError(f"max_steps is {args.max_steps}, but train_sampler has {num_updates=}")
    epochs = args.num_train_epochs
    if args.max_steps < 0 and epochs not in (1, transformers.TrainingArguments.num_train_epochs):
        raise ValueError(
            f"num_train_epochs={epochs} cannot apply: one pass over train_sampler is the whole "
            f"run of {num_updates} updates"
        )
    args = copy.copy(args)
    args.max_steps = args.max_steps if args.max_steps > 0 else num_updates
    return args, range(-(-num_updates * args.gradient_accumulation_steps // turns))


def goes_on(loader: Hosted, args: Any, turns: int) -> bool:
    """Whether it is a scheduled run, which goes on from its own position. Raises if it cannot."""
    if dealer_of(loader).scheduled is None:
        return False
    plan = cast(ScheduledPlan, dealer_of(loader).upcoming(layout_of(loader)))
    accumulation = args.gradient_accumulation_steps
    plan.check()
    needs = [(number, steps * turns) for number, _, steps in plan.changes_of_accumulation()]
    for number, batches in needs:
        if batches != accumulation:
            advice = (
                f"set gradient_accumulation_steps={batches}"
                if all(other == batches for _, other in needs)
                else "the Trainer cannot vary it, so give ScheduledBatchSampler batch_size=None"
            )
            raise ValueError(
                f"update {number} of train_sampler has {batches} batches for each process, but "
                f"gradient_accumulation_steps is {accumulation}: {advice}"
            )
    return True
