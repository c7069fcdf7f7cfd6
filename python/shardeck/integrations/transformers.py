"""shardeck under Hugging Face transformers."""

from typing import TYPE_CHECKING, Any, TypeVar

import transformers
from accelerate import DistributedType

from shardeck._base import checks
from shardeck._run.host import reader_of
from shardeck._torch.batch_samplers.base import BatchSource
from shardeck._torch.batch_samplers.fixed import DistributedBatchSampler
from shardeck._torch.loader.loader import DataLoader
from shardeck._torch.samplers.base import Sampler
from shardeck._torch.samplers.distributed import DistributedSampler
from shardeck.integrations._prepared import Prepared, PreparedLoader, build, forget
from shardeck.integrations._transformers import inherited, internals, ulysses, updates, wrappers
from shardeck.integrations._transformers.choice import Choice, check_source, sampler_of
from shardeck.integrations._transformers.evaluation import EvaluationLoader, RealRows
from shardeck.integrations._transformers.position import Position
from shardeck.integrations._transformers.whole_batches import WholeBatches

__all__ = ["Seq2SeqTrainer", "Trainer", "TrainerMixin"]

_Loader = TypeVar("_Loader", bound=PreparedLoader)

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

    #: While evaluating: whether only the loss is wanted.
    _wants_loss_only: bool | None = None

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
        train_sampler: Sampler | BatchSource | None = None,
        seed_samples: bool = False,
        **kwargs: Any,
    ) -> None:
        if (stock := internals.stock_trainer(type(self))) is None:
            raise TypeError(f"TrainerMixin needs a Trainer after it, got {type(self).__bases__}")
        internals.check(stock)
        if train_sampler is not None:
            check_source(train_sampler)
        self._seed_samples = checks.flag("seed_samples", seed_samples)
        self._train_sampler, self._position = train_sampler, Position()
        super().__init__(*args, **kwargs)
        self._position.join(self.callback_handler.callbacks)

    def _classes_beneath(self) -> tuple[type, ...]:
        classes = type(self).__mro__
        return classes[classes.index(TrainerMixin) + 1 :]

    def _is_stock(self, method: str) -> bool:
        definer = internals.definer(self._classes_beneath(), method)
        return definer is internals.stock_trainer(type(self))

    def _choice(self) -> Choice:
        base = next(cls for cls in self._classes_beneath() if internals.stock_trainer(cls))
        owner = type(self) if base.__module__.startswith("transformers.") else base
        return Choice(self._train_sampler, self.args, owner.__name__)

    def _read(self, stock_loader: Any) -> inherited.Inherited:
        """The base class's loader is built only to be read, and for its collator and workers."""
        if self.accelerator.distributed_type == DistributedType.XLA:
            raise ValueError("shardeck's Trainer does not run on XLA: use the stock Trainer")
        forget(self.accelerator, stock_loader)
        return inherited.read(stock_loader, self._choice().owner)

    def _build(self, cls: type[_Loader], stock: Any, batches: BatchSource) -> _Loader:
        loader = build(cls, Prepared(self.accelerator, stock.dataset), stock, batches)
        vars(loader).update(seed_samples=loader.seed_samples or self._seed_samples)
        has_own_loss = self.label_smoother is not None or self.compute_loss_func is not None
        if reader_of(loader).gives_draws and self.model_accepts_loss_kwargs and not has_own_loss:
            loader.collate_fn = inherited.keeping_targets(loader.collate_fn)
        return loader

    # Training

    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        dataset: Any = self.train_dataset if train_dataset is None else train_dataset
        if self._is_stock("_get_train_sampler"):
            return self._choice().sampler(dataset)
        return self._choice().in_place_of(super()._get_train_sampler(dataset), dataset)

    def get_train_dataloader(self) -> DataLoader[Any]:
        """The training loader."""
        stock, choice, given = super().get_train_dataloader(), self._choice(), self._train_sampler
        theirs = self._read(stock)
        sampler = choice.in_place_of(theirs.sampler, stock.dataset)
        is_overridden = (
            internals.definer(type(self).__mro__, "_get_train_sampler") is not TrainerMixin
        )
        if sampler is not theirs.sampler:
            if self.accelerator.num_processes > 1 and not inherited.is_sharded(
                stock, theirs.sampler
            ):
                checks.warn(
                    f"{choice.owner} has every process read its whole dataset, and TrainerMixin "
                    "shards it: if each has data of its own, give a sampler num_replicas=1"
                )
            if is_overridden:  # and a base that builds its own loader has not asked
                sampler = choice.in_place_of(self._get_train_sampler(stock.dataset), stock.dataset)
        if given is not None and sampler is not sampler_of(given) and not is_overridden:
            choice.refuse_both(f"has its own {type(sampler).__name__}")
        is_shared = ulysses.is_on(self.accelerator)
        batches = choice.batches(theirs, sampler, self._train_batch_size, full_batches=is_shared)
        check_source(batches)
        choice.check_rows_stay(batches)
        if is_shared:
            ulysses.check_batching(reader_of(batches).feed.batching)
        return self._build(PreparedLoader, stock, batches)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        """The Trainer's plan. A run that is counted in updates is one epoch."""
        loader = wrappers.loader_inside(dataloader)
        if loader is not None and (num_updates := updates.total(loader)) is not None:
            args, dataloader = updates.as_one_epoch(args, num_updates, self.get_sp_size())
        return super().set_initial_training_values(args, dataloader)

    def _prepare_for_training(
        self, max_steps: int, train_dataloader: Any, *args: Any, **kwargs: Any
    ) -> Any:
        model, batches = super()._prepare_for_training(max_steps, train_dataloader, *args, **kwargs)
        loader = wrappers.loader_to_follow(
            train_dataloader, type(self).__name__, self._train_sampler, self._seed_samples
        )
        if loader is not None and batches is not train_dataloader:
            if not ulysses.is_on(self.accelerator):
                raise RuntimeError(internals.unexpected(f"it trains on a {type(batches).__name__}"))
            turns = self.get_sp_size()
            batches = ulysses.SharedBatches(self.accelerator, model, train_dataloader, turns)
            self.callback_handler.train_dataloader = batches
        self._position.follow(loader, batches)
        self._position.join(self.callback_handler.callbacks)
        return model, batches

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """The loader itself: it was put in its place when training began."""
        if isinstance(dataloader, ulysses.SharedBatches):
            dataloader.resume(num_batches)
        if isinstance(dataloader, PreparedLoader) or self._position.loader is not None:
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    # Evaluation

    def _get_eval_sampler(self, eval_dataset: Any) -> Any:
        """None in place of the Trainer's own, which may group rows by length."""
        return (
            None if self._is_stock("_get_eval_sampler") else super()._get_eval_sampler(eval_dataset)
        )

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader[Any]:
        """The evaluation loader."""
        stock = super().get_eval_dataloader(eval_dataset)
        # With persistent workers the Trainer hands back the same loader, and so must we.
        loader = getattr(stock, "__dict__", {}).get("_shardeck_loader")
        if loader is None:
            loader = vars(stock)["_shardeck_loader"] = self._evaluation_loader(stock)
        return loader

    def get_test_dataloader(self, test_dataset: Any) -> DataLoader[Any]:
        """The prediction loader."""
        return self._evaluation_loader(super().get_test_dataloader(test_dataset))

    def _evaluation_loader(self, stock: Any) -> EvaluationLoader:
        theirs, owner = self._read(stock), self._choice().owner
        if theirs.batches is not None and not isinstance(theirs.batches, DistributedBatchSampler):
            inherited.refuse(owner, type(theirs.batches).__name__)
        is_plain = isinstance(theirs.sampler, DistributedSampler)
        if not is_plain and not inherited.follows_strategy(theirs.sampler, self.args):
            inherited.shuffles(theirs.sampler, stock.dataset, owner)  # for its refusals
        ulysses.check_evaluation(self.accelerator)
        sampler = DistributedSampler(stock.dataset, shuffle=False)
        batches = DistributedBatchSampler(sampler, theirs.batch_size)
        feed = reader_of(batches).feed
        feed.batching = WholeBatches(feed.stream.order, theirs.batch_size)
        return self._build(EvaluationLoader, stock, batches)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        """The Trainer's loop, over each row once, with the loss that one process would report."""
        if not isinstance(dataloader, EvaluationLoader):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        gather = RealRows(dataloader, self.accelerator, self.args, is_sliced=self.get_cp_size() > 1)
        usual_gather, self.gather_function = self.gather_function, gather
        loss_only = kwargs.get("prediction_loss_only") or self.args.prediction_loss_only
        averaged, self._wants_loss_only = self.args.average_tokens_across_devices, bool(loss_only)
        # Averaged across devices, a batch's loss would depend on the other ranks' batches.
        self.args.average_tokens_across_devices = False
        try:
            output = super().evaluation_loop(dataloader, *args, **kwargs)
        finally:
            self.gather_function, self._wants_loss_only = usual_gather, None
            self.args.average_tokens_across_devices = averaged
        if gather.was_bypassed(output):
            if self._is_stock("evaluation_loop"):
                raise RuntimeError(internals.unexpected("it evaluates without gather_function"))
            checks.warn(
                f"{self._choice().owner} evaluates without gather_function, so rows that fill up "
                "the last steps may count twice: gather with that, or with gather_for_metrics"
            )
        return output

    def _get_num_items_in_batch(self, *args: Any, **kwargs: Any) -> Any:
        count = super()._get_num_items_in_batch(*args, **kwargs)
        if self._wants_loss_only is None:
            return count
        if self.get_cp_size() > 1 and not self._wants_loss_only:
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
