"""`TrainerMixin`, and the stock Trainers with it."""

from typing import TYPE_CHECKING, Any

import transformers

from shardeck._base import checks
from shardeck._hosts.accelerate.adapter.prepared import PreparedLoader
from shardeck._hosts.accelerate.internals import uses_ulysses
from shardeck._hosts.transformers.adapter import (
    internals,
    isolation,
    sft,
    ulysses,
    updates,
    wrappers,
)
from shardeck._hosts.transformers.adapter.callback import PositionCallback
from shardeck._hosts.transformers.adapter.choice import Choice, check_train_sampler
from shardeck._hosts.transformers.adapter.evaluation import EvaluationLoader, RealRows, in_rows
from shardeck._hosts.transformers.adapter.loaders import Loaders
from shardeck._torch.batch_samplers.base import BaseBatchSampler
from shardeck._torch.loader.loader import DataLoader
from shardeck._torch.samplers.base import Sampler
from shardeck._torch.varlen import one_row

if TYPE_CHECKING:
    _Base = transformers.Trainer
else:
    _Base = object


class TrainerMixin(_Base):
    """Gives a `Trainer` subclass shardeck's loaders. List it first among the bases.

    Training resumes by seeking, on any number of processes with the same global batch size.
    Evaluation and prediction count each row once, in dataset order. A class that makes batches in
    a way of its own is refused.

    Args:
        train_sampler: Any shardeck sampler or batch sampler. By default, a `DistributedSampler`
            seeded by `data_seed`, or else `seed`.
        seed_samples: As for `shardeck.DataLoader`, in training and evaluation. The other arguments
            are the Trainer's.
    """

    # Private names are mangled, since any class may be mixed with this one.
    #: While evaluating: whether only the loss is wanted.
    __wants_loss_only: bool | None = None
    #: While evaluating: whether the model takes each batch as one row.
    __wants_one_row = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if internals.stock_trainer(cls) in cls.__mro__[: cls.__mro__.index(TrainerMixin)]:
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
        if (stock := internals.stock_trainer(type(self))) is None:
            raise TypeError(f"TrainerMixin needs a Trainer after it, got {type(self).__bases__}")
        internals.check(stock)
        if train_sampler is not None:
            check_train_sampler(train_sampler)
        self.__seed_samples = checks.flag("seed_samples", seed_samples)
        self.__train_sampler, self.__callback = train_sampler, PositionCallback()
        sft.initialize(self, super().__init__, args, kwargs)
        self.__callback.join(self.callback_handler.callbacks)

    def __loaders(self) -> Loaders:
        choice = Choice(self.__train_sampler, self.args, _owner(type(self)))
        return Loaders(self, choice, self.__seed_samples)

    # TRL's preparation of datasets. transformers' Trainer has neither method.

    def _prepare_dataset(self, *args: Any, **kwargs: Any) -> Any:
        if (kept := sft.prepared(self, args[0] if args else kwargs.get("dataset"))) is not None:
            return kept
        return super()._prepare_dataset(*args, **kwargs)  # type: ignore[misc]

    def _reject_skip_prepare_without_labels(self, datasets: Any, *args: Any, **kwargs: Any) -> Any:
        theirs = {name: each for name, each in datasets.items() if not sft.sequences_in(self, each)}
        return super()._reject_skip_prepare_without_labels(theirs, *args, **kwargs)  # type: ignore[misc]

    # Training

    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        dataset: Any = self.train_dataset if train_dataset is None else train_dataset
        choice = self.__loaders().choice
        if _is_stock(type(self), "_get_train_sampler"):
            return choice.sampler(dataset)
        return choice.in_place_of(super()._get_train_sampler(dataset), dataset)

    def get_train_dataloader(self) -> DataLoader[Any]:
        """The training loader."""
        is_ours = internals.definer(type(self).__mro__, "_get_train_sampler") is TrainerMixin
        stock, own_sampler = super().get_train_dataloader(), self._get_train_sampler
        return self.__loaders().training(
            stock, self._train_batch_size, None if is_ours else own_sampler
        )

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        """The Trainer's plan. A run that is counted in updates is one epoch."""
        if (loader := wrappers.loader_inside(dataloader)) is not None:
            args, dataloader = updates.planned(loader, args, dataloader, self.get_sp_size())
        return super().set_initial_training_values(args, dataloader)

    def _prepare_for_training(
        self, max_steps: int, train_dataloader: Any, *args: Any, **kwargs: Any
    ) -> Any:
        prepare: Any = super()._prepare_for_training
        model, batches = prepare(max_steps, train_dataloader, *args, **kwargs)
        loader = wrappers.loader_to_follow(
            train_dataloader, type(self).__name__, self.__train_sampler, self.__seed_samples
        )
        if loader is not None and batches is not train_dataloader:
            if not uses_ulysses(self.accelerator):
                raise RuntimeError(internals.unexpected(f"it trains on a {type(batches).__name__}"))
            turns = self.get_sp_size()
            batches = ulysses.SharedBatches(self.accelerator, model, train_dataloader, turns)
            self.callback_handler.train_dataloader = batches
        self.__callback.follow(loader, batches)
        self.__callback.join(self.callback_handler.callbacks)
        return model, batches

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """The loader itself: it was put in its place when training began."""
        if isinstance(dataloader, ulysses.SharedBatches):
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
        """The Trainer's loop, over each row once, with the loss that one process would report."""
        if not isinstance(dataloader, EvaluationLoader):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        is_sliced = self.get_cp_size() > 1
        gather: Any = RealRows(dataloader, self.accelerator, self.args, is_sliced=is_sliced)
        usual_gather, self.gather_function = self.gather_function, gather
        loss_only = kwargs.get("prediction_loss_only") or self.args.prediction_loss_only
        averaged, self.__wants_loss_only = self.args.average_tokens_across_devices, bool(loss_only)
        # Averaged across devices, a batch's loss would depend on the other ranks' batches.
        self.args.average_tokens_across_devices = False
        self.__wants_one_row = isolation.wants_one_row(dataloader)
        try:
            output = super().evaluation_loop(dataloader, *args, **kwargs)
        finally:
            self.gather_function, self.__wants_loss_only = usual_gather, None
            self.args.average_tokens_across_devices, self.__wants_one_row = averaged, False
        if gather.was_bypassed(output):
            if _is_stock(type(self), "evaluation_loop"):
                raise RuntimeError(internals.unexpected("it evaluates without gather_function"))
            checks.warn(
                f"{_owner(type(self))} evaluates without gather_function, so rows that fill up "
                "the last steps may count twice: gather with that, or with gather_for_metrics"
            )
        return output

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """The Trainer's step. Its results have a row for each sequence, also with `varlen=True`."""
        if not self.__wants_one_row:
            return super().prediction_step(model, inputs, *args, **kwargs)
        results = super().prediction_step(model, one_row(inputs), *args, **kwargs)
        return in_rows(results, inputs["input_ids"].shape)

    def _get_num_items_in_batch(self, *args: Any, **kwargs: Any) -> Any:
        count = super()._get_num_items_in_batch(*args, **kwargs)
        if self.__wants_loss_only is None:
            return count
        if self.get_cp_size() > 1 and not self.__wants_loss_only:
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


def _beneath(cls: type) -> tuple[type, ...]:
    return cls.__mro__[cls.__mro__.index(TrainerMixin) + 1 :]


def _is_stock(cls: type, method: str) -> bool:
    """Whether no class between the mixin and transformers' Trainer overrides a method."""
    return internals.definer(_beneath(cls), method) is internals.stock_trainer(cls)


def _owner(cls: type) -> str:
    """The class to blame for its batching."""
    base = next(base for base in _beneath(cls) if internals.stock_trainer(base))
    return (cls if base.__module__.startswith("transformers.") else base).__name__
