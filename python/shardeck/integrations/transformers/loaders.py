"""Our loaders, in place of those that a Trainer builds."""

from typing import Any, NamedTuple, TypeVar

from accelerate import DistributedType

from shardeck._implicit import dealer_of, uses_ulysses
from shardeck._plans import WholeBatches
from shardeck._torch import BaseBatchSampler, DistributedBatchSampler, DistributedSampler, Sampler
from shardeck.integrations.accelerate.prepared import Prepared, PreparedLoader, build, forget
from shardeck.integrations.transformers import inherited, isolation, ulysses
from shardeck.integrations.transformers.choice import Choice, check_train_sampler, sampler_of
from shardeck.integrations.transformers.evaluation import EvaluationLoader

_Loader = TypeVar("_Loader", bound=PreparedLoader)


class Loaders(NamedTuple):
    """The Trainer's own loader is built only to be read, and for its collator and workers."""

    trainer: Any
    choice: Choice
    seed_samples: bool

    def training(self, stock: Any, batch_size: int, own_sampler: Any) -> PreparedLoader:
        """`own_sampler` is the `_get_train_sampler` of a class above the mixin, or None."""
        choice, accelerator, theirs = self.choice, self.trainer.accelerator, self._read(stock)
        sampler = self._sampler(stock, theirs.sampler, own_sampler)
        is_shared = uses_ulysses(accelerator)
        batches = choice.batches(theirs, sampler, batch_size, full_batches=is_shared)
        check_train_sampler(batches)
        choice.check_rows_stay(batches)
        choice.lend_seed(batches)
        if is_shared:
            ulysses.check_batching(dealer_of(batches).batching)
        return self._build(PreparedLoader, stock, batches)

    def _sampler(self, stock: Any, theirs: Any, own_sampler: Any) -> Sampler:
        choice = self.choice
        sampler = choice.in_place_of(theirs, stock.dataset)
        if sampler is not theirs:  # The class has built its loader without asking for a sampler.
            is_alone = self.trainer.accelerator.num_processes == 1
            is_chosen = choice.given is not None or own_sampler is not None
            if not (is_alone or is_chosen or inherited.is_sharded(stock, theirs)):
                raise ValueError(
                    f"{choice.owner} has every process read its whole dataset, and TrainerMixin "
                    "would shard it: give its loader a shardeck.DistributedSampler, with "
                    "num_replicas=1 if each process has data of its own"
                )
            if own_sampler is not None:
                return choice.in_place_of(own_sampler(stock.dataset), stock.dataset)
        elif (
            own_sampler is None
            and choice.given is not None
            and theirs is not sampler_of(choice.given)
        ):
            choice.refuse_both(f"has its own {type(theirs).__name__}")
        return sampler

    def evaluation(self, stock: Any) -> EvaluationLoader:
        theirs, owner = self._read(stock), self.choice.owner
        if theirs.batches is not None and not isinstance(theirs.batches, DistributedBatchSampler):
            inherited.refuse(owner, type(theirs.batches).__name__)
        is_plain = isinstance(theirs.sampler, DistributedSampler)
        if not is_plain and not inherited.follows_strategy(theirs.sampler, self.trainer.args):
            inherited.shuffles(theirs.sampler, stock.dataset, owner)  # for its refusals
        ulysses.check_evaluation(self.trainer.accelerator)
        sampler = DistributedSampler(stock.dataset, shuffle=False)
        batches = DistributedBatchSampler(sampler, theirs.batch_size)
        dealer = dealer_of(batches)
        dealer.set_batching(WholeBatches(dealer.run.order, theirs.batch_size))
        return self._build(EvaluationLoader, stock, batches)

    def _read(self, stock: Any) -> inherited.Inherited:
        if self.trainer.accelerator.distributed_type == DistributedType.XLA:
            raise ValueError("shardeck's Trainer does not run on XLA: use the stock Trainer")
        forget(self.trainer.accelerator, stock)
        return inherited.read(stock, self.choice.owner)

    def _build(self, cls: type[_Loader], stock: Any, batches: BaseBatchSampler) -> _Loader:
        trainer = self.trainer
        loader = build(cls, Prepared(trainer.accelerator, stock.dataset), stock, batches)
        vars(loader).update(seed_samples=loader.seed_samples or self.seed_samples)
        isolation.fit_collator(trainer, loader, is_training=cls is not EvaluationLoader)
        return loader
