"""One launch of a recipe: its stage, and whether torchtitan's settings agree with that."""

from functools import cached_property
from typing import Any

import torch
from torchtitan.trainer import Trainer

from shardeck import Recipe, Sequences
from shardeck._base import Shard
from shardeck._implicit import calling_instance
from shardeck._torch import DataLoader as BatchLoader
from shardeck._torch import Stage, SteadyUpdates, is_of_a_recipe
from shardeck.integrations.torchtitan.config import HELD_OUT, Config

_VALIDATE = "give the validator replace(config.dataloader, part=1)"
_START_ANEW = (
    "To begin the recipe with that checkpoint's model, name it in checkpointer.initial_load_path, "
    "keep initial_load_model_only=True, and choose an empty checkpointer.folder"
)


def calling_trainer() -> Any:
    """torchtitan tells a loader neither its steps nor their size, but its Trainer knows both."""
    if (trainer := calling_instance(Trainer)) is None:
        raise TypeError(
            "a recipe's loader must be built by torchtitan's Trainer or by a subclass, so that it "
            "can check the Trainer's settings. In a loop of your own, use stage.loader"
        )
    return trainer


class Launch:
    """The stage is known only once torchtitan has loaded a checkpoint, or has found none."""

    def __init__(self, config: Config, shard: Shard, rows: int) -> None:
        self._trainer, self._shard, self._rows = calling_trainer(), shard, rows
        self.recipe: Recipe = config.dataset
        self._state: dict[str, Any] | None = None
        if hasattr(self._trainer, "dataloader"):
            raise ValueError(f"a second loader would read the recipe's training data: {_VALIDATE}")
        if not config.repeat:
            raise ValueError("repeat=False would have no effect, because a stage has no epochs")
        scored: Any = getattr(self._trainer.config.validator, "dataloader", None)
        dataset = getattr(scored, "dataset", None)
        self._validates = isinstance(dataset, Recipe)
        # The validator builds its loader only after a step.
        if self._validates and (dataset is not self.recipe or scored.part != HELD_OUT):
            raise ValueError(
                "the validator can score only the held-out parts of the recipe that is trained "
                f"on: {_VALIDATE}"
            )
        if isinstance(scored, Config) and scored.split is not None:
            raise ValueError(
                "the validator's split is not the recipe's, so it could score training data: "
                f"{_VALIDATE}, or a corpus of its own with no split"
            )

    def state_dict(self) -> dict[str, Any]:
        """Until the stage has begun. torchtitan loads a checkpoint by filling such a state."""
        if self._state is not None:
            return dict(self._state)
        return self._left[0].loader(None, num_replicas=1, rank=0).state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if not is_of_a_recipe(state):
            raise ValueError(f"the checkpoint was not made with a recipe. {_START_ANEW}")
        self._state, self._left = dict(state), self.recipe.stages(state)
        # With an earlier launch's steps, torchtitan would end as if all were done.
        if (steady := self._steady()) is not None:
            self._check_settings(steady)

    def begin(self) -> BatchLoader[Any]:
        """The stage's loader, as torchtitan asks for its first microbatch."""
        step = self._trainer.engine.num_completed_steps
        if (steady := self._steady()) is None:
            raise ValueError(
                f"the recipe has finished, but training.steps is "
                f"{self._trainer.config.training.steps}: add a stage, or set training.steps={step}"
            )
        if step != steady.updates.start:
            raise ValueError(
                f"torchtitan is at step {step}, but the recipe at update {steady.updates.start}: "
                "leave 'dataloader' and 'train_state' out of checkpointer.exclude_from_loading. "
                f"{_START_ANEW}"
            )
        self._check_settings(steady)
        if self._validates:
            self.held_out()  # for its refusal
        replicas, rank = self._shard
        options: dict[str, Any] = {"num_replicas": replicas, "rank": rank, "source_key": None}
        return self._left[0].loader(self._rows, generator=torch.Generator(), **options)

    def _steady(self) -> SteadyUpdates | None:
        return SteadyUpdates.of(self._left[0], self._state) if self._left else None

    @cached_property
    def _left(self) -> list[Stage]:
        return self.recipe.stages(self._state)

    def held_out(self) -> dict[str, Sequences]:
        """At the length of the stage that this launch runs."""
        stage = self._left[0]
        loaders = stage.validation(1, num_replicas=1, rank=0)
        parts: dict[str, Any] = {name: loader.dataset for name, loader in loaders.items()}
        # A microbatch has sequences of one length.
        parts = {name: part for name, part in parts.items() if part.seq_len == stage.seq_len}
        if not parts:
            raise ValueError(
                f"no source of the recipe holds out a sequence of {stage.seq_len} tokens: set "
                "config.validator = None, or begin a new run with a larger validation in the recipe"
            )
        return parts

    def _check_settings(self, steady: SteadyUpdates) -> None:
        """Names all that must change at once, since each attempt costs a launch."""
        trainer, stage, stop = self._trainer, steady.stage, steady.updates.stop
        config, needs = trainer.config, []
        training, batches = config.training, self._shard.replicas * trainer.num_pp_microbatches
        if training.max_context_length != stage.seq_len:
            needs.append(f"training.max_context_length={stage.seq_len}, in the model's config too")
        given = training.num_tokens_per_microbatch_per_dp_rank
        microbatch = steady.rows(batches, max(given // stage.seq_len, 1)) * stage.seq_len
        if given != microbatch:
            needs.append(f"training.num_tokens_per_microbatch_per_dp_rank={microbatch}")
        given, tokens = training.num_tokens_per_train_step, steady.size * stage.seq_len
        if (microbatch * batches if given < 0 else given) != tokens:
            needs.append(f"training.num_tokens_per_train_step={tokens}")
        if training.steps != stop:
            needs.append(f"training.steps={stop}, {steady.end}")
        if stop < (total := self._left[-1].updates.stop):  # Another launch follows.
            if config.optim.lr_scheduler.total_steps is None:
                needs.append(
                    f"optim.lr_scheduler.total_steps={total}, so that the rate decays once"
                )
            if config.checkpointer is not None and config.checkpointer.last_save_model_only:
                needs.append("checkpointer.last_save_model_only=False, so that the run can go on")
        if needs:
            raise ValueError(
                f"from update {steady.updates.start}, the recipe's stage {stage.name!r} needs "
                f"other settings of torchtitan: set {'; '.join(needs)}"
            )
