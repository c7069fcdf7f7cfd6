"""Which batches to train on, from what the user passed and what the Trainer's class asks for."""

from typing import Any, NamedTuple, NoReturn

from transformers import TrainingArguments

from shardeck._base import show
from shardeck._implicit import dealer_of
from shardeck._torch import BaseBatchSampler, DistributedBatchSampler, DistributedSampler, Sampler
from shardeck.integrations.transformers import inherited
from shardeck.integrations.transformers.inherited import Inherited


def sampler_of(given: Sampler | BaseBatchSampler) -> Sampler:
    return given.sampler if isinstance(given, BaseBatchSampler) else given


def check_train_sampler(given: object) -> None:
    if not isinstance(given, Sampler | BaseBatchSampler):
        raise TypeError(f"train_sampler must be a shardeck sampler, got {show(given)}")
    if not sampler_of(given).pad:
        raise ValueError("train_sampler has pad=False, so ranks would take unequally many steps")
    if not (batching := dealer_of(given).batching).has_fixed_length:
        raise ValueError(
            "the Trainer takes every epoch to be as long as the first, but the number of "
            f"{batching.noun} varies: pass steps_per_epoch to {type(given).__name__}"
        )


class Choice(NamedTuple):
    #: The user's `train_sampler`.
    given: Sampler | BaseBatchSampler | None
    args: Any
    #: The class to name in messages.
    owner: str

    def sampler(self, dataset: Any, *, in_order: bool = False) -> Sampler:
        if self.given is not None:
            return sampler_of(self.given)
        strategy = self.args.train_sampling_strategy
        if strategy not in ("random", "sequential"):
            raise ValueError(
                f"train_sampling_strategy={strategy!r} cannot be resumed by "
                "seeking: pass train_sampler=shardeck.TokenBatchSampler(...) instead"
            )
        shuffle = strategy == "random" and not in_order
        return DistributedSampler(dataset, shuffle=shuffle, seed=self._seed)

    def lend_seed(self, batches: BaseBatchSampler) -> None:
        """To an order with none of its own. The default of `seed` is nobody's choice."""
        args = self.args
        if args.data_seed is not None or args.seed != TrainingArguments.seed:
            dealer_of(batches).run.follow_seed(self._seed)

    @property
    def _seed(self) -> int:
        return int(self.args.seed if self.args.data_seed is None else self.args.data_seed)

    def in_place_of(self, theirs: Any, dataset: Any) -> Sampler:
        """Our sampler for one that a subclass made."""
        if isinstance(theirs, Sampler):
            return theirs
        if inherited.follows_strategy(theirs, self.args):
            return self.sampler(dataset)
        in_order = not inherited.shuffles(theirs, dataset, self.owner)
        if in_order and self.given is not None and self.args.train_sampling_strategy == "random":
            self.refuse_both("reads its rows in order")
        return self.sampler(dataset, in_order=in_order)

    def batches(
        self, theirs: Inherited, sampler: Sampler, batch_size: int, *, full_batches: bool
    ) -> BaseBatchSampler:
        """`batch_size` is what the stock Trainer would use."""
        if theirs.batches is not None:
            if isinstance(self.given, BaseBatchSampler) and self.given is not theirs.batches:
                self.refuse_both(f"has its own {type(theirs.batches).__name__}")
            return theirs.batches
        if not isinstance(self.given, BaseBatchSampler):
            size, drop_last = theirs.batch_size, theirs.drop_last
            return DistributedBatchSampler(sampler, size, drop_last, full_batches=full_batches)
        if sampler is not self.given.sampler:
            self.refuse_both(f"has its own {type(sampler).__name__}")
        if theirs.batch_size != batch_size:
            self.refuse_both(f"has its own batch size, {theirs.batch_size}")
        return self.given

    def refuse_both(self, what: str) -> NoReturn:
        raise TypeError(f"{self.owner} {what}, so it cannot follow train_sampler: leave that out")

    def check_rows_stay(self, batches: BaseBatchSampler) -> None:
        """TRL can shuffle the dataset itself, which only a plain shuffle does not notice."""
        is_skipped = (getattr(self.args, "dataset_kwargs", None) or {}).get("skip_prepare_dataset")
        if self.given is None or is_skipped or not getattr(self.args, "shuffle_dataset", False):
            return
        described = dealer_of(batches).batching.describe()
        if described["kind"] != "shuffle" or not described["shuffle"]:
            raise ValueError(
                f"with shuffle_dataset=True, {self.owner} moves the rows that train_sampler's "
                "indices point to: turn it off"
            )
