"""A `Recipe` as the Trainer's `train_dataset`. Each `train` runs the stage of its checkpoint."""

from pathlib import Path
from typing import Any, cast

import transformers
from transformers.trainer import TRAINER_STATE_NAME

from shardeck import Recipe
from shardeck._torch import BaseBatchSampler, Stage, SteadyUpdates, is_of_a_recipe
from shardeck.integrations.transformers.progress import STATE_KEY

#: Each argument that must keep its default, and why.
_DEFAULTS = {
    "data_seed": "the recipe has its own seed",
    "train_sampling_strategy": "the recipe has its own order",
    "ignore_data_skip": "only the checkpoint's position tells the stage",
    "auto_find_batch_size": "the recipe sets the size of an update",
}


class Stages:
    """Gives a Trainer the data of the stage at which it stands."""

    #: What the latest `train` runs, and the updates of the whole recipe.
    steady: SteadyUpdates
    total: int
    batches: BaseBatchSampler

    def __init__(self, recipe: Recipe, has_eval_dataset: bool) -> None:
        self._recipe, self._has_eval_dataset = recipe, has_eval_dataset

    @classmethod
    def taken_from(cls, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Stages | None":
        """Puts the first stage's data in the recipe's place, for the Trainer's constructor."""
        others = (value for name, value in kwargs.items() if name != "train_dataset")
        if any(isinstance(value, Recipe) for value in (*args, *others)):
            raise TypeError(
                "pass a recipe only by name, as train_dataset=recipe. Its held-out parts are then "
                "the default eval_dataset"
            )
        if not isinstance(recipe := kwargs.get("train_dataset"), Recipe):
            return None
        stages, first = cls(recipe, kwargs.get("eval_dataset") is not None), recipe.stages()[0]
        kwargs["train_dataset"] = stages._open(first, None)
        if not stages._has_eval_dataset and (held_out := _held_out(first)):
            kwargs["eval_dataset"] = held_out
        return stages

    def enter(self, trainer: Any, checkpoint: str | None) -> None:
        """Sets the Trainer's datasets for a `train` from this checkpoint."""
        state = _state_in(trainer, checkpoint)
        if not (left := self._recipe.stages(state)):
            raise ValueError(
                "the recipe has finished at this checkpoint: add a stage to go on, or load the "
                "model with from_pretrained"
            )
        stage, self.total = left[0], left[-1].updates.stop
        self.steady = SteadyUpdates.of(stage, state)
        if not self._has_eval_dataset:
            trainer.eval_dataset = _held_out(stage) or None
            vars(trainer).pop("_eval_dataloaders", None)  # Persistent workers hold another stage's.
        self._check_options(trainer)
        self._check_sizes(trainer)
        trainer.train_dataset = self._open(stage, trainer.args.train_batch_size)

    def _open(self, stage: Stage, batch_size: int | None) -> Any:
        loader = stage.loader(batch_size, style="transformers", source_key=None)
        self.batches = cast(BaseBatchSampler, loader.batch_sampler)
        return loader.dataset

    def _check_options(self, trainer: Any) -> None:
        args = trainer.args
        for name, reason in _DEFAULTS.items():
            if (value := getattr(args, name)) != getattr(transformers.TrainingArguments, name):
                raise ValueError(f"{name}={value!r} cannot apply, since {reason}: leave it out")
        is_saved = args.save_strategy in ("steps", "epoch") and not args.save_only_model
        if self.steady.updates.stop < self.total and not is_saved:
            raise ValueError(
                f"the recipe goes on from a whole checkpoint of update {self.steady.updates.stop}: "
                'set save_strategy="steps" and save_only_model=False'
            )
        if trainer.accelerator.split_batches:
            raise ValueError("split_batches=True cannot apply to a recipe: leave it out")
        held_out = None if self._has_eval_dataset else trainer.eval_dataset
        if held_out and args.metric_for_best_model in ("loss", "eval_loss"):
            raise ValueError(
                "each source of a recipe has a validation loss of its own: choose one, as in "
                f"metric_for_best_model='eval_{next(iter(held_out))}_loss'"
            )

    def _check_sizes(self, trainer: Any) -> None:
        args, steady, needs = trainer.args, self.steady, []
        given, accumulation = args.per_device_train_batch_size, args.gradient_accumulation_steps
        devices = trainer.get_total_train_batch_size(args) // (given * accumulation)
        # Under Ulysses each peer loads a batch too, and they train on those in turn.
        if (rows := steady.rows(devices * trainer.get_sp_size(), given)) != given:
            needs.append(f"per_device_train_batch_size={rows}")
        if (batches := steady.size // (rows * devices)) != accumulation:
            needs.append(f"gradient_accumulation_steps={batches}")
        # Unless max_steps says so, a `train` that ended inside a stage would look like its end.
        if args.max_steps != steady.updates.stop and (args.max_steps > 0 or not steady.ends_stage):
            needs.append(f"max_steps={steady.updates.stop}, {steady.end}")
        if needs:
            raise ValueError(
                f"from update {steady.updates.start}, the recipe's stage {steady.stage.name!r} "
                f"has {steady.size} sequences in an update: set {'; '.join(needs)}"
            )


def _held_out(stage: Stage) -> dict[str, Any]:
    loaders = stage.validation(1, style="transformers")
    return {name: loader.dataset for name, loader in loaders.items()}


def _state_in(trainer: Any, checkpoint: str | None) -> dict[str, Any] | None:
    if checkpoint is None:
        if trainer.state.global_step and trainer.model_init is None:
            raise ValueError(
                "this Trainer has trained, and would begin the recipe again: to go on, pass "
                "resume_from_checkpoint=True"
            )
        return None
    saved = transformers.TrainerState.load_from_json(str(Path(checkpoint, TRAINER_STATE_NAME)))
    state: dict[str, Any] = (saved.stateful_callbacks or {}).get(STATE_KEY, {})
    if not is_of_a_recipe(state):
        raise ValueError(
            f"{checkpoint} was not made with a recipe. To begin the recipe with its model, load "
            "that with from_pretrained, and leave out resume_from_checkpoint"
        )
    return state
