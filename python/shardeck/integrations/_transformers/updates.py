"""A run counted in updates, under a Trainer that has one accumulation for all of them."""

import copy
from typing import Any

import transformers

from shardeck._run.host import Hosted, layout_of, reader_of


def total(loader: Hosted) -> int | None:
    """The run's updates, skipped ones included; or None if the loader counts epochs."""
    batching = reader_of(loader).feed.batching
    return batching.num_updates if batching.counts_updates else None


def is_over(loader: Hosted) -> bool:
    """Skips make that sooner than the Trainer expects."""
    reader = reader_of(loader)
    return reader.feed.batching.counts_updates and reader.place().finished


def as_one_epoch(args: Any, num_updates: int, turns: int) -> tuple[Any, range]:
    """The arguments and the length of loader from which the Trainer plans the same run.

    Skipped updates count, so that the learning rates do not depend on when a skip became known.
    """
    if args.max_steps > num_updates:
        raise ValueError(f"max_steps is {args.max_steps}, but train_sampler has {num_updates=}")
    epochs = args.num_train_epochs
    if args.max_steps < 0 and epochs not in (1, transformers.TrainingArguments.num_train_epochs):
        raise ValueError(
            f"num_train_epochs={epochs} cannot apply: one pass over train_sampler is the whole "
            f"run of {num_updates} updates"
        )
    planned = copy.copy(args)
    planned.max_steps = args.max_steps if args.max_steps > 0 else num_updates
    return planned, range(-(-num_updates * args.gradient_accumulation_steps // turns))


def check_accumulation(loader: Hosted, accumulation: int, turns: int) -> None:
    plan = reader_of(loader).upcoming(layout_of(loader))
    plan.check()
    needs = [(update.number, update.parts * turns) for update in plan.turning_points()]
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
