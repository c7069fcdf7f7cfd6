"""What `pretrain` calls to get its data."""

from collections.abc import Callable, Mapping
from typing import Any

from megatron.training import get_run_config

from shardeck._base import checks, show
from shardeck._files import Settings
from shardeck._implicit import dealer_of
from shardeck._torch import Shuffle, checked_shuffle
from shardeck.integrations.megatron import flags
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
        data: A function to call in place of the flags' paths, on every rank. It takes the sequence
            length, and returns the training data, or a tuple of the training, validation and test
            data. Each is a shardeck sampler, a dataset or None, with `Sequences` in the style
            "megatron".
        shuffle: True, or "cuts" to keep the documents in their stored order, as for `Sequences`.
        storage_options: As for `Corpus`, for the flags' paths. Pass them on every rank.
        remix: Accept other sources or weights than the checkpoint's. Each source goes on where it
            was.
        adopt: Go on from a checkpoint although samples may then repeat, as when another loader made
            it, or when new paths may hold tokens of its sources.
    """

    is_distributed = True  # Megatron then calls it on every rank.

    def __init__(
        self,
        data: Callable[[int], Any] | None = None,
        *,
        shuffle: Shuffle = True,
        remix: bool = False,
        adopt: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if data is not None and not callable(data):
            raise TypeError(
                f"data must be a function that returns the data, got {show(data)}. Pass "
                "DatasetProvider() to pretrain, with its brackets"
            )
        settings = Settings.checked(None, storage_options, None)
        self._data, self._opening = data, Opening(checked_shuffle(shuffle), settings)
        if data is not None and (shuffle is not True or settings.options):
            given = "storage_options" if settings.options else "shuffle='cuts'"
            raise ValueError(f"{given} would have no effect, because data is a function")
        self._remix, self._adopt = checks.flag("remix", remix), checks.flag("adopt", adopt)

    def __call__(self, sample_counts: Any, vp_stage: int | None = None) -> tuple[Any, Any, Any]:
        run = get_run_config()
        flags.check(run, has_own_data=self._data is not None)
        settings = run.validation
        wanted = set() if settings.skip_train else {TRAINING}
        if settings.full_validation or settings.eval_iters:
            wanted |= {VALIDATION, TEST}
        saved = resumed_state(run, adopt=self._adopt) if TRAINING in wanted else None
        if self._data is None:
            given = open_splits(run.data.dataset, wanted, self._opening, saved, self._adopt)
        else:
            given = self._data(run.data.dataset.sequence_length)
        if isinstance(given, tuple | list) and len(given) != len(SPLITS):
            raise ValueError(
                f"data must return one thing, or three for {SPLITS}, got {show(given)}"
            )
        train, valid, test = given if isinstance(given, tuple | list) else (given, None, None)
        if TRAINING in wanted and train is None:
            raise ValueError("there is no training data: give some, or pass --skip-train")
        if VALIDATION in wanted and valid is None:
            raise ValueError(
                f"there is no validation data, but --eval-iters is {settings.eval_iters} and "
                f"--full-validation is {settings.full_validation}: give some, or --eval-iters 0"
            )
        if self._adopt and self._data is None and train is not None:
            dealer_of(train).run.accept_repeats()
        training = Training(run, train, saved, self._remix) if TRAINING in wanted else None
        valid, test = _evaluations(run, valid, test) if VALIDATION in wanted else (None, None)
        run.data.dataloader.dataloader_type = "external"  # so Megatron uses these as they are
        return training, valid, test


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
