"""What `pretrain` calls to get its data."""

from collections.abc import Callable, Mapping
from typing import Any

from megatron.training import get_run_config

from shardeck._base import checks, show
from shardeck._files import Settings
from shardeck._implicit import dealer_of
from shardeck._torch import Recipe, Shuffle, checked_shuffle
from shardeck.integrations.megatron import flags, recipes
from shardeck.integrations.megatron.checkpoints import resumed_state
from shardeck.integrations.megatron.files import (
    SPLITS,
    TEST,
    TRAINING,
    VALIDATION,
    Opening,
    open_splits,
)
from shardeck.integrations.megatron.loaders import Evaluation, Training


class DatasetProvider:
    """The dataset provider to pass to Megatron's `pretrain`. It follows Megatron's own data flags.

    Its state is saved in Megatron's checkpoints, and a run resumes exactly on any number of ranks.

    Args:
        data: A `Recipe` or a function, in place of the flags' paths. Of a recipe, a launch runs the
            stage in which the checkpoint stands. A function is called on every rank. It takes the
            sequence length, and returns the training data, or a tuple of the training, validation
            and test data. Each is a shardeck sampler, a dataset or None, with `Sequences` in the
            style "megatron".
        shuffle: True, or "cuts" to keep the documents in their stored order, as for `Sequences`.
        storage_options: As for `Corpus`, for the flags' paths. Pass them on every rank.
        remix: Accept other sources or weights than the checkpoint's. Each source goes on where it
            was.
        adopt: Go on from a checkpoint although samples may then repeat, as when another loader made
            it, or when new paths may hold tokens of its sources.
        balance: As for `ScheduledBatchSampler`, over an iteration's micro-batches. It needs
            --dataloader-inter-document-masking.
    """

    is_distributed = True  # Megatron then calls it on every rank.

    def __init__(
        self,
        data: Recipe | Callable[[int], Any] | None = None,
        *,
        shuffle: Shuffle = True,
        remix: bool = False,
        adopt: bool = False,
        storage_options: Mapping[str, Any] | None = None,
        balance: bool = False,
    ) -> None:
        if not (data is None or isinstance(data, Recipe) or callable(data)):
            raise TypeError(
                f"data must be a function that returns the data, or a shardeck.Recipe, got "
                f"{show(data)}. Pass DatasetProvider() to pretrain, with its brackets"
            )
        settings = Settings.checked(None, storage_options, None)
        self._data, self._opening = data, Opening(checked_shuffle(shuffle), settings)
        self._remix, self._adopt = checks.flag("remix", remix), checks.flag("adopt", adopt)
        self._balance = checks.flag("balance", balance)
        idle = {"storage_options": bool(settings.options), "shuffle='cuts'": shuffle is not True}
        because = "a function"
        if isinstance(data, Recipe):
            idle |= {"remix": self._remix, "adopt": self._adopt, "balance": self._balance}
            because = "a recipe, which opens, orders and resumes its sources itself"
        if data is not None and (given := [name for name in idle if idle[name]]):
            raise ValueError(f"{given[0]} would have no effect, because data is {because}")

    def __call__(self, sample_counts: Any, vp_stage: int | None = None) -> tuple[Any, Any, Any]:
        run = get_run_config()
        flags.check(run, has_own_data=self._data is not None)
        settings = run.validation
        wanted = set() if settings.skip_train else {TRAINING}
        if settings.full_validation or settings.eval_iters:
            wanted |= {VALIDATION, TEST}
        if isinstance(self._data, Recipe):
            training, valid, test = recipes.splits_of(run, wanted, self._data)
        else:
            training, valid, test = self._splits(run, wanted, self._data)
        if VALIDATION in wanted and valid is None:
            raise ValueError(
                f"there is no validation data, but --eval-iters is {settings.eval_iters} and "
                f"--full-validation is {settings.full_validation}: give some, or --eval-iters 0"
            )
        valid, test = _evaluations(run, valid, test) if VALIDATION in wanted else (None, None)
        run.data.dataloader.dataloader_type = "external"  # so Megatron uses these as they are
        return training, valid, test

    def _splits(
        self, run: Any, wanted: set[str], data: Callable[[int], Any] | None
    ) -> tuple[Any, Any, Any]:
        """The training batches, and the validation and test data."""
        saved = resumed_state(run, adopt=self._adopt) if TRAINING in wanted else None
        if data is None:
            given = open_splits(run.data.dataset, wanted, self._opening, saved, self._adopt)
        else:
            given = data(run.data.dataset.sequence_length)
        if isinstance(given, tuple | list) and len(given) != len(SPLITS):
            raise ValueError(
                f"data must return one thing, or three for {SPLITS}, got {show(given)}"
            )
        train, valid, test = given if isinstance(given, tuple | list) else (given, None, None)
        if TRAINING not in wanted:
            return None, valid, test
        if train is None:
            raise ValueError("there is no training data: give some, or pass --skip-train")
        if self._adopt and data is None:
            dealer_of(train).run.accept_repeats()
        return Training(run, train, saved, self._remix, self._balance), valid, test


def _evaluations(run: Any, valid: Any, test: Any) -> tuple[Any, Any]:
    if not run.validation.multiple_validation_sets:
        valid = Evaluation(run, VALIDATION, valid)
        return valid, None if test is None else Evaluation(run, TEST, test)
    if test is not None:
        raise ValueError(
            "Megatron cannot score test data under --multiple-validation-sets: give none, as with "
            "--split 99,1,0"
        )
    sets = valid if isinstance(valid, list) else [valid]
    return [Evaluation(run, VALIDATION, each) for each in sets], None
