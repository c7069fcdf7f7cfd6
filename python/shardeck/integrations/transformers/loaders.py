"""Our loaders, in place of those that the class under the mixin builds.

Its loader is only read, for its batching, its collator and its workers. A class is judged by what
it builds, and not by what it overrides: most overrides only delegate.
"""

from typing import Any, NamedTuple, NoReturn, TypeVar

from accelerate import DistributedType, data_loader
from torch.utils import data
from transformers import TrainingArguments

from shardeck import DataLoader, DistributedBatchSampler, DistributedSampler
from shardeck._base import show
from shardeck._implicit import dealer_of, uses_ulysses
from shardeck._plans import Batching, WholeBatches
from shardeck._torch import BaseBatchSampler, Sampler
from shardeck.integrations.accelerate.prepared import Prepared, PreparedLoader, build, forget
from shardeck.integrations.transformers.evaluation import EvaluationLoader
from shardeck.integrations.transformers.isolation import fit_collator

_Loader = TypeVar("_Loader", bound=PreparedLoader)
_STOCK_LOADERS = (data.DataLoader, data_loader.DataLoaderShard, data_loader.DataLoaderDispatcher)
_SEEKABLE_STRATEGIES = ("random", "sequential")


def check_train_sampler(given: object) -> None:
    if not isinstance(given, Sampler | BaseBatchSampler):
        raise TypeError(f"train_sampler must be a shardeck sampler, got {show(given)}")
    if not _sampler_of(given).pad:
        raise ValueError("train_sampler has pad=False, so ranks would take unequally many steps")
    if not (batching := dealer_of(given).batching).has_fixed_length:
        raise ValueError(
            "the Trainer takes every epoch to be as long as the first, but the number of "
            f"{batching.noun} varies: pass steps_per_epoch to {type(given).__name__}"
        )


class Loaders(NamedTuple):
    """Joins what the user has passed with what the Trainer's class asks for, or refuses."""

    trainer: Any
    args: Any
    #: The user's `train_sampler`.
    given: Sampler | BaseBatchSampler | None
    seed_samples: bool
    #: The class to blame for its batching.
    owner: str

    def sampler(self, dataset: Any, *, in_order: bool = False) -> Sampler:
        if self.given is not None:
            return _sampler_of(self.given)
        strategy = self.args.train_sampling_strategy
        if strategy not in _SEEKABLE_STRATEGIES:
            raise ValueError(
                f"train_sampling_strategy={strategy!r} cannot be resumed by "
                "seeking: pass train_sampler=shardeck.TokenBatchSampler(...) instead"
            )
        shuffle = strategy == "random" and not in_order
        return DistributedSampler(dataset, shuffle=shuffle, seed=_seed(self.args))

    def in_place_of(self, theirs: Any, dataset: Any) -> Sampler:
        """Our sampler for one that a subclass made."""
        if isinstance(theirs, Sampler):
            return theirs
        in_order = self._is_in_order(theirs, dataset)
        if in_order and self.given is not None and self.args.train_sampling_strategy == "random":
            self._refuse_both("reads its rows in order")
        return self.sampler(dataset, in_order=in_order)

    def training(self, stock: Any, batch_size: int, own_sampler: Any) -> PreparedLoader:
        """`own_sampler` is the `_get_train_sampler` of a class above the mixin, or None."""
        args, given, theirs = self.args, self.given, self._batches_of(stock)
        sampler = self._training_sampler(stock, theirs.sampler, own_sampler)
        is_shared = uses_ulysses(self.trainer.accelerator)
        if isinstance(theirs, BaseBatchSampler):
            if isinstance(given, BaseBatchSampler) and given is not theirs:
                self._refuse_both(f"has its own {type(theirs).__name__}")
            batches = theirs
        elif isinstance(given, BaseBatchSampler):
            if sampler is not given.sampler:
                self._refuse_both(f"has its own {type(sampler).__name__}")
            if theirs.batch_size != batch_size:
                self._refuse_both(f"has its own batch size, {theirs.batch_size}")
            batches = given
        else:
            size, drop_last = theirs.batch_size, theirs.drop_last
            batches = DistributedBatchSampler(sampler, size, drop_last, full_batches=is_shared)
        check_train_sampler(batches)
        batching = dealer_of(batches).batching
        self._check_rows_stay(batching)
        if args.data_seed is not None or args.seed != TrainingArguments.seed:  # somebody's choice
            dealer_of(batches).run.follow_seed(_seed(args))
        if is_shared and batching.batch_size is None:
            raise ValueError(
                f"Ulysses needs batches of one size, so it cannot take {batching.noun}"
            )
        return self._build(PreparedLoader, stock, batches)

    def _training_sampler(self, stock: Any, theirs: Any, own_sampler: Any) -> Sampler:
        sampler, given = self.in_place_of(theirs, stock.dataset), self.given
        if isinstance(theirs, Sampler):
            if own_sampler is None and given is not None and theirs is not _sampler_of(given):
                self._refuse_both(f"has its own {type(theirs).__name__}")
            return sampler
        # The class has built its loader without asking for a sampler.
        if own_sampler is not None:
            return self.in_place_of(own_sampler(stock.dataset), stock.dataset)
        is_prepared = isinstance(stock, data_loader.DataLoaderShard)
        is_sharded = is_prepared or isinstance(theirs, data.DistributedSampler)
        if given is None and not is_sharded and self.trainer.accelerator.num_processes > 1:
            raise ValueError(
                f"{self.owner} has every process read its whole dataset, and TrainerMixin "
                "would shard it: give its loader a shardeck.DistributedSampler, with "
                "num_replicas=1 if each process has data of its own"
            )
        return sampler

    def _check_rows_stay(self, batching: Batching) -> None:
        """TRL can shuffle the dataset itself, which only a plain shuffle does not notice."""
        is_skipped = (getattr(self.args, "dataset_kwargs", None) or {}).get("skip_prepare_dataset")
        if self.given is None or is_skipped or not getattr(self.args, "shuffle_dataset", False):
            return
        described = batching.describe()
        if described["kind"] != "shuffle" or not described["shuffle"]:
            raise ValueError(
                f"with shuffle_dataset=True, {self.owner} moves the rows that train_sampler's "
                "indices point to: turn it off"
            )

    def evaluation(self, stock: Any) -> EvaluationLoader:
        theirs, accelerator = self._batches_of(stock), self.trainer.accelerator
        if isinstance(theirs, BaseBatchSampler) and not isinstance(theirs, DistributedBatchSampler):
            self._refuse(type(theirs).__name__)
        if not isinstance(theirs.sampler, DistributedSampler):
            self._is_in_order(theirs.sampler, stock.dataset)  # for its refusals
        handler = accelerator.parallelism_config.sp_handler if uses_ulysses(accelerator) else None
        if not getattr(handler, "sp_disable_in_eval", True):
            raise ValueError(
                "with sp_disable_in_eval=False, Ulysses would take the processes' different "
                "batches for slices of one: leave it on"
            )
        sampler = DistributedSampler(stock.dataset, shuffle=False)
        batches = DistributedBatchSampler(sampler, theirs.batch_size)
        dealer = dealer_of(batches)
        dealer.set_batching(WholeBatches(dealer.run.order, theirs.batch_size))
        return self._build(EvaluationLoader, stock, batches)

    def _build(self, cls: type[_Loader], stock: Any, batches: BaseBatchSampler) -> _Loader:
        loader = build(cls, Prepared(self.trainer.accelerator, stock.dataset), stock, batches)
        vars(loader).update(seed_samples=loader.seed_samples or self.seed_samples)
        fit_collator(self.trainer, loader, is_training=cls is not EvaluationLoader)
        return loader

    def _batches_of(self, stock: Any) -> Any:
        """Its batch sampler, which must be shardeck's, or cut a sampler into equal batches."""
        if self.trainer.accelerator.distributed_type == DistributedType.XLA:
            raise ValueError("shardeck's Trainer does not run on XLA: use the stock Trainer")
        forget(self.trainer.accelerator, stock)
        if isinstance(getattr(stock, "dataset", None), data.IterableDataset):
            raise TypeError("shardeck needs a map-style dataset, got an IterableDataset")
        if not _iterates_as(stock, *_STOCK_LOADERS, DataLoader, PreparedLoader):
            self._refuse(type(stock).__name__)
        batches = stock.batch_sampler
        if isinstance(batches, data_loader.BatchSamplerShard):
            batches = batches.batch_sampler
        if not (isinstance(batches, BaseBatchSampler) or _iterates_as(batches, data.BatchSampler)):
            self._refuse("batch_size=None" if batches is None else type(batches).__name__)
        return batches

    def _is_in_order(self, sampler: Any, dataset: Any) -> bool:
        """Raises unless the sampler gives every row once, either shuffled or in order."""
        is_stock = type(sampler).__module__.startswith("transformers.")
        if is_stock and self.args.train_sampling_strategy not in _SEEKABLE_STRATEGIES:
            return False  # It goes by length.
        size = len(dataset)
        is_sequential = _iterates_as(sampler, data.SequentialSampler)
        if sampler is None or (is_sequential and len(sampler) == size):
            return True
        is_random = _iterates_as(sampler, data.RandomSampler, data_loader.SeedableRandomSampler)
        is_permutation = is_random and not sampler.replacement
        if is_permutation and len(sampler) == len(sampler.data_source) == size:
            return False
        if _iterates_as(sampler, data.DistributedSampler) and len(sampler.dataset) == size:
            return not sampler.shuffle
        self._refuse(type(sampler).__name__)

    def _refuse(self, what: str) -> NoReturn:
        raise TypeError(
            f"{self.owner} makes its own batches, with {what}, and shardeck's loader would replace "
            f"them: use {self.owner} without TrainerMixin, or have it build a shardeck sampler"
        )

    def _refuse_both(self, what: str) -> NoReturn:
        raise TypeError(f"{self.owner} {what}, so it cannot follow train_sampler: leave that out")


def _sampler_of(given: Sampler | BaseBatchSampler) -> Sampler:
    return given.sampler if isinstance(given, BaseBatchSampler) else given


def _seed(args: Any) -> int:
    return int(args.seed if args.data_seed is None else args.data_seed)


def _iterates_as(value: Any, *classes: Any) -> bool:
    """A subclass that adds only bookkeeping, such as `set_epoch`, yields what its base does."""
    return any(getattr(type(value), "__iter__", None) is cls.__iter__ for cls in classes)
