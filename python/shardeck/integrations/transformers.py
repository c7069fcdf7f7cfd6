"""shardeck under Hugging Face transformers."""

import math
from typing import TYPE_CHECKING, Any

import torch.utils.data
import transformers

from shardeck._base.checks import show
from shardeck._base.codec import Place
from shardeck._run.host import layout_of, reader_of
from shardeck._torch.batch_samplers.base import BatchSource
from shardeck._torch.batch_samplers.fixed import DistributedBatchSampler
from shardeck._torch.loader.loader import DataLoader
from shardeck._torch.samplers.base import Sampler
from shardeck._torch.samplers.distributed import DistributedSampler
from shardeck.integrations._evaluation import Evaluating, EvaluationLoader, RealRows
from shardeck.integrations._prepared import Prepared, PreparedLoader, build, forget

__all__ = ["Seq2SeqTrainer", "Trainer", "TrainerMixin"]

# Under "stateful_callbacks" in trainer_state.json, so it is written together with `global_step`.
_STATE_KEY = "shardeck"

if TYPE_CHECKING:
    _Base = transformers.Trainer
else:
    _Base = object


class TrainerMixin(_Base):
    """Gives a `Trainer` subclass shardeck's loaders. List it first among the bases.

    Training resumes by seeking, on any number of processes with the same global batch size.
    Evaluation and prediction count each row once, in dataset order.

    Args:
        train_sampler: Any shardeck sampler or batch sampler. By default, a `DistributedSampler`
            seeded by `data_seed`, or else `seed`. The other arguments are the Trainer's.
    """

    def __init__(
        self, *args: Any, train_sampler: Sampler | BatchSource | None = None, **kwargs: Any
    ) -> None:
        if not hasattr(super(), "get_resumed_dataloader"):
            raise TypeError(
                "TrainerMixin must come before a Trainer of transformers 5.27 or newer among a "
                f"class's bases; this is {transformers.__version__}, with {type(self).__bases__}"
            )
        if train_sampler is not None:
            _check_train_sampler(train_sampler)
        self._train_sampler = train_sampler
        super().__init__(*args, **kwargs)
        self.add_callback(_KeepPosition())

    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        dataset: Any = self.train_dataset if train_dataset is None else train_dataset
        if self._train_sampler is not None:
            return _sampler_of(self._train_sampler)
        args = self.args
        if args.train_sampling_strategy not in ("random", "sequential"):
            raise ValueError(
                f"train_sampling_strategy={args.train_sampling_strategy!r} cannot be resumed by "
                "seeking: pass train_sampler=shardeck.TokenBatchSampler(...) instead"
            )
        seed = args.seed if args.data_seed is None else args.data_seed
        return DistributedSampler(
            dataset, shuffle=args.train_sampling_strategy == "random", seed=seed
        )

    def _get_eval_sampler(self, eval_dataset: Any) -> None:
        """None, since the Trainer's own may group rows by length."""

    def _settings_of(self, stock_loader: Any) -> Any:
        """The Trainer's own loader is built only for its dataset, collator and workers."""
        forget(self.accelerator, stock_loader)
        if isinstance(stock_loader.dataset, torch.utils.data.IterableDataset):
            raise TypeError("shardeck needs a map-style dataset, got an IterableDataset")
        return stock_loader

    def get_train_dataloader(self) -> DataLoader[Any]:
        """The training loader."""
        stock = self._settings_of(super().get_train_dataloader())
        batches = self._train_sampler
        if not isinstance(batches, BatchSource):
            sampler = _check_train_sampler(self._get_train_sampler(stock.dataset))
            drop_last = self.args.dataloader_drop_last
            batches = DistributedBatchSampler(
                _sampler_of(sampler), self._train_batch_size, drop_last
            )
        return build(PreparedLoader, Prepared(self.accelerator, stock.dataset), stock, batches)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """The loader itself: it was put in its place when training began."""
        if isinstance(dataloader, PreparedLoader):
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader[Any]:
        """The evaluation loader."""
        stock = super().get_eval_dataloader(eval_dataset)
        # With persistent workers the Trainer hands back the same loader, and so must we.
        if "_shardeck_loader" not in vars(stock):
            vars(stock)["_shardeck_loader"] = self._evaluation_loader(stock)
        loader: DataLoader[Any] = vars(stock)["_shardeck_loader"]
        return loader

    def get_test_dataloader(self, test_dataset: Any) -> DataLoader[Any]:
        """The prediction loader."""
        return self._evaluation_loader(super().get_test_dataloader(test_dataset))

    def _evaluation_loader(self, stock: Any) -> EvaluationLoader:
        sampler = DistributedSampler(self._settings_of(stock).dataset, shuffle=False)
        batches = DistributedBatchSampler(sampler, self.args.eval_batch_size)
        return build(EvaluationLoader, Evaluating(self.accelerator, stock.dataset), stock, batches)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        """The Trainer's loop, over each row once, with the loss that one process would report."""
        if not isinstance(dataloader, EvaluationLoader):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        self.gather_function = RealRows(  # type: ignore[assignment]
            dataloader,
            self.accelerator,
            as_objects=self.args.eval_use_gather_object,
            loss_repeats=self.args.eval_batch_size,
        )
        # Averaged across devices, a batch's loss would depend on the other ranks' padding.
        averaged, self.args.average_tokens_across_devices = (
            self.args.average_tokens_across_devices,
            False,
        )
        self._is_evaluating = averaged
        try:
            return super().evaluation_loop(dataloader, *args, **kwargs)
        finally:
            self.args.average_tokens_across_devices, self._is_evaluating = averaged, False

    def _get_num_items_in_batch(self, *args: Any, **kwargs: Any) -> Any:
        count = super()._get_num_items_in_batch(*args, **kwargs)
        # The Trainer divides out the tensor-parallel peers, which an unaveraged count never had.
        if count is not None and getattr(self, "_is_evaluating", False):
            return count * self.get_tp_size()
        return count


class Trainer(TrainerMixin, transformers.Trainer):
    """transformers' `Trainer` with `TrainerMixin`."""


class Seq2SeqTrainer(TrainerMixin, transformers.Seq2SeqTrainer):
    """transformers' `Seq2SeqTrainer` with `TrainerMixin`."""


def _sampler_of(source: Sampler | BatchSource) -> Sampler:
    return source.sampler if isinstance(source, BatchSource) else source


def _check_train_sampler(sampler: object) -> Sampler | BatchSource:
    if not isinstance(sampler, Sampler | BatchSource):
        raise TypeError(f"train_sampler must be a shardeck sampler, got {show(sampler)}")
    if not _sampler_of(sampler).pad:
        raise ValueError("train_sampler has pad=False, so ranks would take unequally many steps")
    if not (batching := reader_of(sampler).feed.batching).has_fixed_length:
        raise ValueError(
            "the Trainer takes every epoch to be as long as the first, but the number of "
            f"{batching.noun} varies: pass steps_per_epoch to {type(sampler).__name__}"
        )
    return sampler


class _KeepPosition(transformers.TrainerCallback):
    """Records the loader's state after each optimizer step, and restores it on resume."""

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if isinstance(loader := kwargs["train_dataloader"], PreparedLoader):
            state.stateful_callbacks[_STATE_KEY] = loader.state_dict()

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        loader = kwargs["train_dataloader"]
        if not isinstance(loader, PreparedLoader) or args.ignore_data_skip:
            return
        # The Trainer works out its place from `global_step` alone.
        accumulation = args.gradient_accumulation_steps
        epoch, updates = divmod(state.global_step, max(math.ceil(len(loader) / accumulation), 1))
        escape = "or set ignore_data_skip=True to start the epoch over"
        reader, layout = reader_of(loader), layout_of(loader)
        if not state.global_step:
            if reader.cursor.resuming not in (None, Place(0)) or reader.steps_done(layout):
                raise ValueError(
                    "train_sampler holds a loaded or sought position, but training starts at "
                    "step 0: pass resume_from_checkpoint, or build a new sampler"
                )
            reader.stream.seek(Place(0))
        elif _STATE_KEY in state.stateful_callbacks:
            loader.load_state_dict(state.stateful_callbacks[_STATE_KEY])
        else:
            raise ValueError(
                "this checkpoint was not saved by a shardeck Trainer, so its data order is "
                f"another: resume it with the Trainer that saved it, {escape}"
            )
        data = (reader.upcoming(layout).start.epoch, reader.steps_done(layout))
        if data != (epoch, updates * accumulation):
            raise ValueError(
                f"the Trainer resumes at epoch {epoch}, batch {updates * accumulation}, but the "
                f"data at epoch {data[0]}, batch {data[1]}: keep the global batch size (processes "
                f"x batch size x accumulation) as it was, and under drop_last or with token "
                f"batches the accumulation too, {escape}"
            )
