"""One stage of a recipe as one launch, if Megatron's flags agree with it."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, TypeAlias

from megatron.training import get_args, get_train_state

from shardeck._base import checks, show
from shardeck._implicit import dealer_of
from shardeck._orders import from_position
from shardeck._plans import Balanced, BatchSchedule
from shardeck._sources import sequences_in
from shardeck._torch import MixtureSampler, Recipe, Stage, is_of_a_recipe
from shardeck.integrations.megatron import checkpoints
from shardeck.integrations.megatron.files import TRAINING, VALIDATION
from shardeck.integrations.megatron.loaders import Updates, schedule_of
from shardeck.integrations.megatron.masks import MASKING, is_uneven, without_end_tokens

_FINETUNE = "A recipe cannot take such a run over: pass --finetune to start it from these weights"

_Sets: TypeAlias = dict[str, Any]


def splits_of(run: Any, wanted: set[str], recipe: Recipe) -> tuple[Any, Any, None]:
    """The training batches, and the validation and test data."""
    if TRAINING not in wanted:
        sets = _held_out(_stage_to_score(run, recipe)) if VALIDATION in wanted else {}
        return None, _arranged(run, sets), None
    saved = _saved_state(run)
    if not (stages := recipe.stages(saved and checkpoints.to_load(saved))):
        raise ValueError(
            f"the recipe has ended, with iteration {get_train_state().iteration}: add a stage to "
            "train on, or pass --skip-train to evaluate"
        )
    sets = _held_out(stages[0]) if VALIDATION in wanted else {}
    return _StageUpdates(run, stages[0], saved, sets), _arranged(run, sets), None


def _saved_state(run: Any) -> dict[str, Any] | None:
    if run.checkpoint.override_ckpt_iteration is not None:
        raise ValueError(
            "shardeck cannot honour --override-ckpt-iteration: only a checkpoint says where a "
            "recipe's sources stand. Roll back with --ckpt-step"
        )
    saved = checkpoints.resumed_state(run, adopt=False, cure=_FINETUNE)
    if saved is not None and not is_of_a_recipe(saved):
        raise ValueError(f"the checkpoint was made without a recipe. {_FINETUNE}")
    return saved


def _stage_to_score(run: Any, recipe: Recipe) -> Stage:
    """Under --skip-train any weights may be scored, so the stage is chosen by its length."""
    stages, seq_len = recipe.stages(), run.data.dataset.sequence_length
    if not (fitting := [stage for stage in stages if stage.seq_len == seq_len]):
        lengths = " or ".join(map(str, sorted({stage.seq_len for stage in stages})))
        raise ValueError(
            f"no stage of the recipe has sequences of {seq_len} tokens: pass --seq-length {lengths}"
        )
    done = get_train_state().iteration
    return next((stage for stage in fitting if done <= stage.updates.stop), fitting[-1])


def _held_out(stage: Stage) -> _Sets:
    loaders = stage.validation(1, style="megatron", num_replicas=1)
    found: _Sets = {name: loader.dataset for name, loader in loaders.items()}
    sets = {name: each for name, each in found.items() if each.seq_len == stage.seq_len}
    if short := [name for name in found if name not in sets]:
        # Not refused: the only cure is to hold out more, which would change the training data.
        checks.warn(
            f"the validation part of {show(short)} is shorter than one sequence of "
            f"{stage.seq_len:,} tokens, and is left out"
        )
    return sets


def _arranged(run: Any, sets: _Sets) -> Any:
    """A list of the sets, or their even mixture."""
    if not sets:
        return None
    settings = run.validation
    if not settings.multiple_validation_sets:
        return MixtureSampler(sets, [1] * len(sets), seed=0)
    # Each virtual pipeline stage calls the provider, so they may be set already.
    if settings.validation_set_names not in (None, list(sets)):
        raise ValueError(
            "shardeck cannot honour --validation-set-names: each set has its source's name, so "
            "leave it out"
        )
    settings.validation_set_names = list(sets)
    return list(sets.values())


class _StageUpdates(Updates):
    """What remains of a stage."""

    def __init__(self, run: Any, stage: Stage, saved: Any, held_out: _Sets) -> None:
        super().__init__(run)
        self._stage, self._updates = stage, stage.updates.stop
        self._sizes = stage.schedule
        options = self._loader_options()
        options["num_replicas"], options["rank"] = self._shard
        loader = stage.loader(self._rows, style="megatron", source_key=None, **options)
        # All of it at once, since each launch of a large job is slow.
        if advice := [*self._advice(), *self._advice_on_masks(loader, held_out)]:
            raise ValueError(
                f"iteration {get_train_state().iteration + 1} belongs to the recipe's stage "
                f"{stage.name!r}, which needs other flags:\n" + "\n".join(advice)
            )
        self._read(loader)
        checkpoints.attach(run, loader, saved)

    def _advice(self) -> Iterator[str]:
        run, stage, sizes, end = self._run, self._stage, self._sizes, self._updates
        train, update = run.train, get_train_state().iteration
        ahead = [size for _, size in from_position(list(sizes), update)]
        if any(later < size for size, later in pairwise(ahead)):
            raise ValueError(
                f"the batch size falls within the recipe's stage {stage.name!r}, which Megatron "
                "cannot follow: begin another stage there"
            )
        theirs = schedule_of(run, sizes, update, sizes.samples_before(update))
        last = train.train_iters
        if train.train_samples:  # Megatron stops at whichever of the two it reaches first.
            last = min(last, theirs.update_at(train.train_samples - 1) + 1)
        given = run.data.dataset.sequence_length, _before(end, theirs), last
        if given != (stage.seq_len, list(sizes), end):
            yield from self._advice_on_lengths(ahead)
        replicas, common = self._shard.replicas, math.gcd(*ahead)
        if common % replicas:
            yield f"use a number of data-parallel ranks that divides {common}, and not {replicas}"
        elif common % (replicas * self._rows):
            yield f"pass --micro-batch-size {math.gcd(common // replicas, self._rows)}"
        # Megatron would count on the periodic save, which a skipped iteration does not make.
        interval = run.checkpoint.save and run.checkpoint.save_interval
        if end in train.iterations_to_skip and interval and not end % interval:
            yield f"use a --save-interval that does not divide {end}, to save the stage's end"

    def _advice_on_lengths(self, ahead: list[int]) -> Iterator[str]:
        """They are given together, since Megatron reckons each from the others."""
        train, scheduler = self._run.train, self._run.scheduler
        seq_len, sizes, end = self._stage.seq_len, self._sizes, self._updates
        yield f"pass --seq-length {seq_len}"
        if get_args().max_position_embeddings < seq_len:
            yield f"pass --max-position-embeddings {seq_len}"
        if train.train_samples and len(ahead) == 1:
            yield f"pass --global-batch-size {ahead[0]}"
            # Megatron also stops at these samples divided by this size, whatever the past's were.
            yield f"pass --train-samples {max(sizes.samples_before(end), end * ahead[0])}"
        else:
            yield from self._advice_on_sizes()
            yield f"pass --train-iters {end}"
            if train.train_samples:  # Megatron fails on it beside a schedule of batch sizes.
                yield "leave out --train-samples"
                yield "give the learning rate's warmup and decay in iterations"
        # Otherwise Megatron refuses a checkpoint of a run with another length.
        may_differ = (
            scheduler.override_opt_param_scheduler or scheduler.use_checkpoint_opt_param_scheduler
        )
        if get_train_state().iteration and not may_differ:
            yield "pass --override-opt-param-scheduler"

    def _advice_on_sizes(self) -> Iterator[str]:
        """With the past ones, by which Megatron turns the learning rate's iterations to samples."""
        sizes, has_schedule = self._sizes, self._run.train.step_batch_size_schedule is not None
        # Megatron divides each threshold by the present length, also an earlier stage's.
        steps = [f"{sizes.samples_before(at) * self._stage.seq_len}:{size}" for at, size in sizes]
        if len(steps) > 1:
            yield f'pass --step-batch-size-schedule "{" ".join(steps)}"'
            if not has_schedule:
                yield "leave out --global-batch-size"
        else:
            yield f"pass --global-batch-size {sizes.samples_before(1)}"
            if has_schedule:
                yield "leave out --step-batch-size-schedule"

    def _advice_on_masks(self, loader: Any, held_out: _Sets) -> Iterator[str]:
        trained, is_balanced = loader.dataset, isinstance(dealer_of(loader).batching, Balanced)
        found = [each for data in (trained, *held_out.values()) for each in sequences_in(data)]
        needs_boundaries = any(each.isolation for each in without_end_tokens(found))
        needs_boundaries |= is_balanced
        if needs_boundaries and not self._masks.inter_document_masking:
            yield f"pass {MASKING}"
        is_per_token = self._run.model.transformer.calculate_per_token_loss
        if is_uneven(sequences_in(trained)) and not is_per_token:
            yield "pass --calculate-per-token-loss"


def _before(end: int, sizes: BatchSchedule) -> list[tuple[int, int]]:
    return [(first, size) for first, size in sizes if first < end]
