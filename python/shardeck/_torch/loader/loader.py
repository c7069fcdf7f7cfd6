"""torch's DataLoader, sharded, counting what the training loop has really received."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import cached_property, partial
from itertools import count
from typing import Any, TypeVar

import torch.utils.data

from shardeck._base import checks
from shardeck._implicit import call_site, check_stock_trainer, dealer_of, layout_of, unwrap_batches
from shardeck._plans import Plan
from shardeck._run import LoaderDealer, Pass, ReadStats, given_group
from shardeck._sources import keeping_generators, with_seeds
from shardeck._torch.any_sampler import Dealt
from shardeck._torch.batch_samplers import BaseBatchSampler
from shardeck._torch.collectives.agreement import check_pass, saves_nothing
from shardeck._torch.loader.arguments import Sharding, check_can_be_stacked, resolve_batches
from shardeck._torch.loader.fetch import Fetcher, Listed, stock_iterator, torch_iterator
from shardeck._torch.loader.iterator import Fetch, LoaderIterator
from shardeck._torch.loader.placing import Placing, checked_device, current, is_gpu
from shardeck._torch.loader.read_ahead import Announced, announced
from shardeck._torch.samplers import Sampler

_Sample = TypeVar("_Sample", covariant=True)
_FIXED = ("shuffle", "seed_samples", "read_ahead", *Sharding._fields)


class DataLoader(Dealt, torch.utils.data.DataLoader[_Sample]):
    """torch's `DataLoader`, sharded across ranks, reshuffled each epoch and exactly resumable.

    Once it has handed out an epoch's last batch, its next pass is the next epoch. If a loop is left
    sooner, the next one goes on from there; or starts over, if the loader does not shuffle.

    It takes torch's arguments, with `sampler` and `batch_sampler` limited to shardeck's, then
    `DistributedSampler`'s `seed`, `num_replicas`, `rank` and `group`. The order depends on `seed`
    alone: `generator` seeds only the workers.

    With `seed_samples=True`, the global generators of torch's CPU, numpy and `random` are seeded
    for each sample from its place in the run. Random augmentation is then the same for any ranks,
    batch size and workers, and across a resume. The loop's own random numbers are not disturbed.

    Over data in a bucket, or with `mmap=False`, it starts the reads of later batches early,
    a few at first and then more. `read_ahead` is the most batches, for all workers together: by
    default 256 samples or chunks, and at least 8. 0 turns it off. Those reads take at most
    256 MiB, or what the variable `SHARDECK_READ_AHEAD_MIB` says.

    With a `device`, batches arrive there. On a GPU, the next is copied from pinned memory on a side
    stream while the loop works. State and `update` still describe the batch that the loop holds.

    If a batch fails, the iterator's next `next` tries it again.
    """

    read_ahead: int | None
    _dealer: LoaderDealer

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Sampler | None = None,
        batch_sampler: BaseBatchSampler | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        seed: int = checks.DEFAULT_SEED,
        num_replicas: int | None = None,
        rank: int | None = None,
        group: Any = None,
        seed_samples: bool = False,
        read_ahead: int | None = None,
        device: torch.device | str | int | None = None,
    ) -> None:
        if not checks.flag("in_order", in_order):
            raise ValueError("in_order=False would make the loader's position meaningless")
        given, self._given_host = unwrap_batches(batch_sampler)
        sharding = Sharding(seed, num_replicas, rank, group)
        batches = resolve_batches(dataset, batch_size, shuffle, sampler, given, drop_last, sharding)
        self.seed_samples = checks.flag("seed_samples", seed_samples)
        device = checked_device(device)
        if read_ahead is not None:
            read_ahead = checks.integer("read_ahead", read_ahead)
        dealer = LoaderDealer(
            dealer_of(batches), seeds_samples=self.seed_samples, read_ahead=read_ahead
        )
        self._batches, self._dealer, dealer.device = batches, dealer, device
        if device is not None:  # over any that a subclass has set
            vars(self).update(device=device)
        super().__init__(
            dataset,
            batch_sampler=batches if given is batch_sampler else batch_sampler,
            num_workers=num_workers,
            collate_fn=collate_fn,
            pin_memory=pin_memory,
            timeout=timeout,
            worker_init_fn=worker_init_fn,
            multiprocessing_context=multiprocessing_context,
            generator=generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
        )
        # Beside a batch sampler torch reports placeholders, and then locks these attributes.
        vars(self).update(
            sampler=batches.sampler,
            batch_size=dealer.batching.batch_size,
            drop_last=dealer.batching.drop_last or batches.sampler.drop_last,
            shuffle=shuffle,
            read_ahead=read_ahead,
            **Sharding.of(batches.sampler)._asdict(),
        )
        dealer.note_dataset(dataset)
        if self.seed_samples:
            dealer.run.order = dealer.run.order.seeding()
        if collate_fn is None and dealer.batching.batch_size != 1:
            check_can_be_stacked(dealer.run, dataset)

    def __setattr__(self, name: str, value: Any) -> None:
        if (name in _FIXED and name in vars(self)) or (name == "device" and self._owns_device):
            raise ValueError(f"setting {name} would have no effect: build a new loader")
        super().__setattr__(name, value)

    @cached_property
    def device(self) -> torch.device | None:
        """Where its batches arrive, or None if they are left where they were made."""
        return self._dealer.device

    @property
    def _owns_device(self) -> bool:
        """A user's subclass that was given no device may use the name in its own way."""
        is_given = "_dealer" in vars(self) and self._dealer.device is not None
        return is_given or type(self).__module__.startswith("shardeck.")

    @property
    def sampler(self) -> Sampler:
        """The shardeck sampler underneath."""
        self._host().note_inspection(self._dealer)
        return self._batches.sampler

    @sampler.setter
    def sampler(self, placeholder: object) -> None:
        """Only torch's constructor gets this far."""

    @property
    def seed(self) -> int:
        """The sampler's seed. If none was given, it is a loaded state's, a framework's, or 0."""
        return self._batches.sampler.seed

    @seed.setter
    def seed(self, placeholder: object) -> None:
        """Only a subclass's constructor gets this far, before it calls ours."""

    @property
    def group(self) -> Any:
        """The sampler's `group`, or None. The loader does not keep a destroyed one alive."""
        return given_group(Sharding.of(self._batches.sampler).group)

    @group.setter
    def group(self, placeholder: object) -> None:
        """Only a subclass's constructor gets this far, before it calls ours."""

    def __bool__(self) -> bool:
        # Python would ask for the length, which can take a pass over the data.
        return self._whole_epoch().has_step(0)

    def __iter__(self) -> LoaderIterator:  # type: ignore[override]
        return LoaderIterator(self, self._dealer, self._begin)

    @property
    def epoch(self) -> int:
        """The epoch of the latest pass; or of the next, after `set_epoch` or a load."""
        return self._dealer.cursor.epoch

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch of the next pass."""
        self._dealer.set_epoch(self._dealer.run.order.check_epoch(epoch))

    @property
    def batch_num_real(self) -> int:
        """How many rows of the batch just yielded are not padding. They come first; it may be 0."""
        plan, step = self._dealer.latest_step("batch_num_real")
        return plan.real_rows(step)

    @property
    def update(self) -> int:
        """The optimizer update that the batch just yielded belongs to, in a scheduled run.

        After a dataset's error, it is that of the batch that failed.
        """
        return self._dealer.latest_update("update").number

    @property
    def accumulation(self) -> int:
        """How many of this rank's batches that update has. Divide each batch's loss by it."""
        return self._dealer.latest_update("accumulation").accumulation

    @property
    def ends_update(self) -> bool:
        """Whether the batch just yielded is the last of its update, so the optimizer steps."""
        update = self._dealer.latest_update("ends_update")
        return update.batch + 1 == update.accumulation

    def skip(self, updates: range | int | list[int] | list[range] | None = None) -> None:
        """Leaves updates of a scheduled run out, as `ScheduledBatchSampler.skip` does.

        In a run of epochs it takes no argument, and leaves out this rank's batch that has just
        failed. Among other ranks, this one must still take the step, as on its previous batch.
        """
        self._dealer.check_not_replaced()
        if updates is None:
            self._dealer.skip_failed_batch()
        else:
            self._dealer.skip(updates)

    def seek(self, *, update: int | None = None, samples: int | None = None) -> None:
        """Moves a scheduled run to an update's start: the running loop, or else the next pass.

        Give the update's number, or the count of all ranks' samples before it. It suits a framework
        that keeps only a counter. Unlike a load, it cannot tell whether the data has changed.
        """
        self._dealer.check_not_replaced()
        self._dealer.seek_update(update, samples)

    def peek(self) -> Any:
        """The batch that the loop gets next. It moves nothing, so one rank alone may call it."""
        plan, step = self._dealer.next_step(layout_of(self))
        if not plan.has_step(step):
            raise IndexError("there is no batch to peek at: the next pass is empty")
        draws = self._dealer.draws_at(plan, step)
        request: Any = with_seeds(plan, step, draws) if self.seed_samples else draws
        if self._dealer.read_stats is not None:
            request = Announced(request, later=[], is_first=True)
        # In a worker if the loop's batches are, since the dataset may rely on `worker_init_fn`.
        settings: dict[str, Any] = {"num_workers": min(self.num_workers, 1)}
        settings |= {"persistent_workers": False, "batch_sampler": [request], "generator": None}
        with keeping_generators(), current(self._dealer.device):
            return next(self._placed(torch_iterator(self, self._dealer, **settings)))

    def read_stats(self) -> dict[str, float]:
        """The `requests`, `bytes` and `retries` of its reads by ranges, workers' included.

        `replaced` counts the items that a map has replaced, and `seconds_waited` is how long loops
        have waited for batches. All are totals since the loader was built, and all stay 0 if it
        neither reads by ranges nor may replace.
        """
        self._dealer.check_not_replaced()
        return (self._dealer.read_stats or ReadStats()).totals()

    def state_dict(self, *, consumed_batches: int | None = None) -> dict[str, Any]:
        """The position after the last batch that the loop received, whatever workers prefetched.

        Under a wrapper that itself reads ahead, pass `consumed_batches`: how many batches of the
        current pass have been trained on.
        """
        dealer = self._dealer
        dealer.check_not_replaced()
        if saves_nothing(self):
            return {}
        pass_ = dealer.cursor.current if consumed_batches is None else None
        if pass_ and pass_.steps and (untrained := self._host().untrained_steps(dealer)):
            return dealer.state_at(pass_.plan.position_after(pass_.steps - untrained))
        return dealer.state_at(dealer.position(consumed_batches=consumed_batches))

    def load_state_dict(self, state_dict: dict[str, Any], *, remix: bool = False) -> None:
        """Continues a saved pass, under any ranks, batch size and workers.

        A loop that is running goes on from there; otherwise the next pass does.
        """
        self._dealer.check_not_replaced()
        with self._host().loading(self._dealer):
            self._dealer.load(state_dict, remix)

    def _begin(self) -> tuple[Pass, Fetch] | None:
        dealer, host = self._dealer, self._host()
        check_stock_trainer()
        if not host.before_pass(dealer):
            return None
        if dealer.latest_pass is not None and self.persistent_workers:
            dealer.latest_pass.is_closed = True
        if self.seed_samples:  # which a Trainer may have turned on since the constructor
            dealer.run.order = dealer.run.order.seeding()
        was_loaded = dealer.cursor.loaded is not None
        pass_ = dealer.begin(host.layout(dealer), call_site())
        plan = pass_.plan
        check_pass(self, pass_)
        host.note_pass(plan)
        # torch draws the workers' seed as it starts, which an unbroken run did before the save.
        had_workers = self.persistent_workers and was_loaded and plan.start.epoch > 0
        return pass_, partial(self._fetch, plan, had_workers or plan.start.offset > 0)

    def _fetch(self, plan: Plan, has_drawn: bool, first: int, is_retry: bool) -> Iterator[Any]:
        with current(self._dealer.device):
            return self._placed(self._collated(plan, has_drawn or is_retry, first))

    def _placed(self, batches: Iterator[Any]) -> Iterator[Any]:
        return batches if (device := self._dealer.device) is None else Placing(batches, device)

    def _collated(self, plan: Plan, has_drawn: bool, first: int) -> Iterator[Any]:
        dealer, is_wrapped = self._dealer, self.batch_sampler is not self._batches
        requests: Iterator[Any] = (draws := dealer.draws(plan, first))
        if self.seed_samples:
            requests = map(partial(with_seeds, plan), count(first), requests)
        if dealer.read_stats is not None:
            limit = dealer.read_ahead if dealer.reads_by_ranges else 0
            requests = announced(requests, self.num_workers, limit, plan.order.chunk)
        generators = keeping_generators(self.generator) if has_drawn else nullcontext()
        with dealer.yielding(map(Listed, requests) if is_wrapped else requests), generators:
            if self.num_workers or self.pin_memory or is_wrapped:
                return super().__iter__()
            # It takes longer over a batch than indexing does. It is made all the same, since the
            # loop's random numbers depend on the seed that it draws.
            stock_iterator(self)
        fetcher = Fetcher(self, dealer, workers=0)
        if fetcher.stack and dealer.read_stats is None:
            return map(fetcher.stack, draws)
        return map(fetcher.__getitems__, requests)  # Unlike a generator, it goes on after an error.

    def _get_iterator(self) -> Any:
        # Behind workers, torch pins on a thread of its own.
        pins = self.pin_memory or bool(self.num_workers and is_gpu(self._dealer.device))
        return torch_iterator(self, self._dealer, pin_memory=pins)
