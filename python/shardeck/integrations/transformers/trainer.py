"""`TrainerMixin`, and the stock Trainers with it."""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, cast
from unittest.mock import patch

import transformers
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

from shardeck._base import checks
from shardeck._implicit import Model, uses_ulysses
from shardeck._sources import one_row, sequences_in
from shardeck._torch import BaseBatchSampler, DataLoader, Sampler
from shardeck.integrations.accelerate.prepared import PreparedLoader
from shardeck.integrations.transformers import evaluation, progress, sft
from shardeck.integrations.transformers.loaders import Loaders, check_train_sampler
from shardeck.integrations.transformers.recipe import Stages

if TYPE_CHECKING:
    _Base = transformers.Trainer
else:
    _Base = object

# An override of a method that has been renamed would silently do nothing.
_PRIVATE = (
    *("_inner_training_loop", "_prepare_for_training"),
    *("get_resumed_dataloader", "_get_num_items_in_batch"),
)
# Sets an object's attributes for the length of a `with`.
_replaced = partial(patch.multiple, create=True)


class TrainerMixin(_Base):
    """Gives a `Trainer` subclass shardeck's loaders. List it first among the bases.

    Training resumes by seeking, on any number of processes with the same global batch size.
    Evaluation and prediction count each row once, in dataset order. A class that makes batches in
    a way of its own is refused. `train_dataset` may be a `Recipe`, and each `train` then runs the
    stage at which its checkpoint stands.

    Args:
        train_sampler: Any shardeck sampler or batch sampler. By default, a `DistributedSampler`.
            Unless it has a seed of its own, it follows `data_seed`, or else a `seed` other than 42.
        seed_samples: As for `shardeck.DataLoader`, in training and evaluation. The other arguments
            are the Trainer's.
    """

    # Private names are mangled or prefixed, since any class may be mixed with this one.
    #: While evaluating: whether only the loss is wanted.
    _shardeck_loss_only: bool | None = None
    #: While evaluating: whether the model takes each batch as one row.
    _shardeck_one_row = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if transformers.Trainer in cls.__mro__[: cls.__mro__.index(TrainerMixin)]:
            raise TypeError(
                f"{cls.__name__} has TrainerMixin after the Trainer, where it would do nothing: "
                "list TrainerMixin first"
            )

    def __init__(
        self,
        *args: Any,
        train_sampler: Sampler | BaseBatchSampler | None = None,
        seed_samples: bool = False,
        **kwargs: Any,
    ) -> None:
        if not isinstance(self, transformers.Trainer):
            raise TypeError(f"TrainerMixin needs a Trainer after it, got {type(self).__bases__}")
        for name in _PRIVATE:
            if not hasattr(transformers.Trainer, name):
                raise TypeError(_unexpected(f"its Trainer has no {name}"))
        self.__stages = Stages.taken_from(args, kwargs)
        if self.__stages is not None:
            if train_sampler is not None:
                raise TypeError("a recipe has its own order: leave out train_sampler")
            train_sampler = self.__stages.batches
        elif train_sampler is not None:
            check_train_sampler(train_sampler)
        self.__seed_samples = checks.flag("seed_samples", seed_samples)
        self.__train_sampler, self.__callback = train_sampler, progress.PositionCallback()
        sft.initialize(self, super().__init__, args, kwargs)
        self.__callback.join(self.callback_handler.callbacks)

    def __loaders(self) -> Loaders:
        beneath = type(self).__mro__[type(self).__mro__.index(TrainerMixin) + 1 :]
        base = next(base for base in beneath if issubclass(base, transformers.Trainer))
        owner = type(self) if base.__module__.startswith("transformers.") else base
        return Loaders(self, self.args, self.__train_sampler, self.__seed_samples, owner.__name__)

    # TRL's preparation of datasets. transformers' Trainer has neither method.

    def _prepare_dataset(self, *args: Any, **kwargs: Any) -> Any:
        dataset = args[0] if args else kwargs.get("dataset")
        if isinstance(dataset, sft.StandIn):
            # The evaluation sets come next, and one of TRL's own needs the true options.
            return dataset.leave()
        if sft.left_alone(self, dataset):
            return dataset
        return super()._prepare_dataset(*args, **kwargs)  # type: ignore[misc]

    def _reject_skip_prepare_without_labels(self, datasets: Any, *args: Any, **kwargs: Any) -> Any:
        theirs = {name: each for name, each in datasets.items() if not sft.left_alone(self, each)}
        return super()._reject_skip_prepare_without_labels(theirs, *args, **kwargs)  # type: ignore[misc]

    # Training

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        """`train` has found the checkpoint, which tells a recipe's stage."""
        if (stages := self.__stages) is not None:
            self._train_batch_size = self.args.train_batch_size  # Each stage may have its own.
            stages.enter(self, kwargs["resume_from_checkpoint"])
            self.__train_sampler = stages.batches
            self.__callback.until = stages.steady.updates.stop
        return super()._inner_training_loop(*args, **kwargs)

    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        dataset: Any = self.train_dataset if train_dataset is None else train_dataset
        if _is_stock(type(self), "_get_train_sampler"):
            return self.__loaders().sampler(dataset)
        return self.__loaders().in_place_of(super()._get_train_sampler(dataset), dataset)

    def get_train_dataloader(self) -> DataLoader[Any]:
        """The training loader."""
        is_ours = type(self)._get_train_sampler is TrainerMixin._get_train_sampler  # noqa: SLF001 (our own)
        stock, own = super().get_train_dataloader(), self._get_train_sampler
        return self.__loaders().training(stock, self._train_batch_size, None if is_ours else own)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        """The Trainer's plan. A run that is counted in updates is one epoch."""
        args, dataloader = progress.planned(
            args, dataloader, self.get_sp_size(), self.__callback.until
        )
        return super().set_initial_training_values(args, dataloader)

    def _prepare_for_training(
        self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: Any
    ) -> Any:
        loader = self.__loader_to_follow(train_dataloader, resume_from_checkpoint is not None)
        # The refusals of the evaluation sets' loaders come now, and not in mid-run.
        sets = self.eval_dataset if self.args.eval_strategy != "no" else None
        for name, dataset in sets.items() if isinstance(sets, Mapping) else [(None, sets)]:
            if sequences_in(dataset):
                self.get_eval_dataloader(name)
        if self.accelerator.num_processes > 1 and not self.is_deepspeed_enabled:
            self.__undo_preparation_for_evaluation()
        if self.__stages is not None:
            max_steps = self.__stages.total  # One learning-rate schedule spans all the stages.
        prepare: Any = super()._prepare_for_training
        model, batches = prepare(max_steps, train_dataloader, resume_from_checkpoint)
        if loader is not None and batches is not train_dataloader:
            if not uses_ulysses(self.accelerator):
                raise RuntimeError(_unexpected(f"it trains on a {type(batches).__name__}"))
            turns = self.get_sp_size()
            batches = progress.SharedBatches(self.accelerator, model, train_dataloader, turns)
            self.callback_handler.train_dataloader = batches
        self.__callback.follow(loader, batches)
        self.__callback.join(self.callback_handler.callbacks)
        return model, batches

    def __loader_to_follow(self, batches: Any, resumes: bool) -> PreparedLoader | None:
        """The loader whose position is the loop's. With None, resuming is left to the Trainer."""
        name, given = type(self).__name__, self.__train_sampler
        if (loader := progress.loader_inside(batches)) is None:
            is_read = any(layer is given for layer in progress.layers_of(batches))
            if (given is not None and not is_read) or self.__seed_samples:
                lost = "seed_samples" if self.__seed_samples else "train_sampler"
                raise TypeError(f"{name} makes a loader that ignores {lost}: leave that out")
        elif hasattr(batches, "__len__") and len(batches) == len(loader):
            return loader
        elif (resumes or self.args.save_strategy != "no") and not self.args.ignore_data_skip:
            raise ValueError(
                f"{name} trains on a {type(batches).__name__} of another length than shardeck's "
                "loader, so no checkpoint could resume the data: keep one batch for each of the "
                'loader\'s, or neither resume nor save, with save_strategy="no"'
            )
        return None

    def __undo_preparation_for_evaluation(self) -> None:
        """accelerate prepares a model only once, and for evaluation it joins no gradients."""
        joining = (DistributedDataParallel, FullyShardedDataParallel, FSDPModule)
        wrapped, model = self.model_wrapped, cast(Any, self.model)
        is_joined = any(isinstance(module, joining) for module in wrapped.modules())
        if getattr(wrapped, "_is_accelerate_prepared", False) and not is_joined:
            # A wrapper, as of PEFT or torch.compile, shows the mark of the model inside it.
            for module in (*wrapped.modules(), *model.modules()):
                vars(module).pop("_is_accelerate_prepared", None)
            self.model_wrapped = model

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """The Trainer's loss. Label smoothing is over `shift_labels`, if the batch has them."""
        smoother = self.label_smoother
        is_smoothed = smoother is not None and not self.compute_loss_func
        if is_smoothed and "shift_labels" in inputs and (facts := Model(self)).means_shift_labels:
            smoother = _smoothing_over(inputs["shift_labels"], smoother)
            if not facts.takes("shift_labels"):
                inputs = {key: value for key, value in inputs.items() if key != "shift_labels"}
        with _replaced(self, label_smoother=smoother):
            return super().compute_loss(model, inputs, *args, **kwargs)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """The loader itself: it was put in its place when training began."""
        if isinstance(dataloader, progress.SharedBatches):
            dataloader.resume(num_batches)
        if isinstance(dataloader, PreparedLoader) or self.__callback.loader is not None:
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    # Evaluation

    def _get_eval_sampler(self, eval_dataset: Any) -> Any:
        """None in place of the Trainer's own, which may group rows by length."""
        if _is_stock(type(self), "_get_eval_sampler"):
            return None
        return super()._get_eval_sampler(eval_dataset)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader[Any]:
        """The evaluation loader."""
        stock = super().get_eval_dataloader(eval_dataset)
        # With persistent workers the Trainer hands back the same loader, and so must we.
        loader = getattr(stock, "__dict__", {}).get("_shardeck_loader")
        if loader is None:
            loader = vars(stock)["_shardeck_loader"] = self.__loaders().evaluation(stock)
        return loader

    def get_test_dataloader(self, test_dataset: Any) -> DataLoader[Any]:
        """The prediction loader."""
        return self.__loaders().evaluation(super().get_test_dataloader(test_dataset))

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        """The Trainer's loop, over each row once. The loss is the mean over all targets."""
        if not isinstance(dataloader, evaluation.EvaluationLoader):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        names = ("description", "prediction_loss_only", "ignore_keys", "metric_key_prefix")
        given = dict(zip(names, args, strict=False)) | kwargs
        loss_only = bool(given.get("prediction_loss_only") or self.args.prediction_loss_only)
        gather, mean = evaluation.RealRows(self, dataloader), evaluation.MeanLoss(self, dataloader)
        with (
            _replaced(self, _shardeck_loss_only=loss_only, _shardeck_one_row=dataloader.joins_rows),
            _replaced(self, gather_function=gather, prediction_step=mean.step),
            _replaced(self, _loss_shifts_labels=mean.shifts_labels),
            _replaced(self.accelerator, gather_for_metrics=gather.for_metrics),
            # Averaged across devices, a batch's loss would depend on the other ranks' batches.
            _replaced(self.args, average_tokens_across_devices=False),
        ):
            output = super().evaluation_loop(dataloader, *args, **kwargs)
        if gather.was_bypassed(output):
            raise RuntimeError(
                f"{self.__loaders().owner}'s evaluation_loop would count the rows "
                "that fill up the last steps twice: gather with accelerator.gather_for_metrics"
            )
        mean.report(output.metrics, f"{given.get('metric_key_prefix', 'eval')}_loss")
        return output

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """The Trainer's step. Its results have a row for each sequence, also with `varlen=True`."""
        if not self._shardeck_one_row:
            return super().prediction_step(model, inputs, *args, **kwargs)
        results = super().prediction_step(model, one_row(inputs), *args, **kwargs)
        return evaluation.in_rows(results, inputs["input_ids"].shape)

    def _get_num_items_in_batch(self, *args: Any, **kwargs: Any) -> Any:
        count = super()._get_num_items_in_batch(*args, **kwargs)
        if self._shardeck_loss_only is None:
            return count
        if self.get_cp_size() > 1 and not self._shardeck_loss_only:
            raise ValueError(
                "under context parallelism a process predicts only a slice of each sequence: "
                "set prediction_loss_only=True, or evaluate without it"
            )
        if self.get_cp_size() > 1 and count is None:
            raise ValueError(
                "under context parallelism the slices' losses can be joined only for a model "
                "that takes num_items_in_batch: evaluate without it"
            )
        # The Trainer divides out all peers, which an unaveraged count never had. Context-parallel
        # ones stay divided out, so that the mean of their losses is the batch's.
        return count if count is None else count * self.get_tp_size() * self.get_sp_size()


class Trainer(TrainerMixin, transformers.Trainer):
    """transformers' `Trainer` with `TrainerMixin`."""


class Seq2SeqTrainer(TrainerMixin, transformers.Seq2SeqTrainer):
    """transformers' `Seq2SeqTrainer` with `TrainerMixin`."""


def _is_stock(cls: type, method: str) -> bool:
    """Whether no class between the mixin and transformers' Trainer overrides a method."""
    return getattr(super(TrainerMixin, cls), method) is getattr(transformers.Trainer, method)


def _unexpected(what: str) -> str:
    return (
        f"transformers {transformers.__version__} is not as shardeck's Trainer expects: {what}. "
        "Install transformers 5.27"
    )


def _smoothing_over(targets: Any, smoother: Any) -> Any:
    """The stock smoother shifts the labels only for classes that it knows."""

    def smoothed(outputs: Any, labels: Any, shift_labels: bool = False, **rest: Any) -> Any:
        is_next_token = labels.shape == targets.shape  # and not a class for each sequence
        return smoother(outputs, targets if is_next_token else labels, **rest)

    return smoothed
