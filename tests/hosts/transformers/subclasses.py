"""`TrainerMixin` over and under other Trainer classes."""

from unittest import mock

import pytest
import torch
import transformers
from support.ranks import assert_stream, steps_of, world
from support.streams import SAMPLERS, SIZE, chunks, flatten, global_order
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)
from transformers.trainer_utils import EvalLoopOutput

import shardeck
from hosts.transformers.parts import Echo, arguments, rows, train
from shardeck.integrations.transformers import Trainer, TrainerMixin

SHUFFLED = global_order("shuffle")


def over(**methods):
    """The mixin over a class named Theirs."""
    return type("Mixed", (TrainerMixin, type("Theirs", (transformers.Trainer,), methods)), {})


def sampling(make):
    return over(_get_train_sampler=lambda self, dataset: make(dataset))


def loading(make, is_prepared=True):
    def get_train_dataloader(self):
        loader = make(self.train_dataset)
        return self.accelerator.prepare(loader) if is_prepared else loader

    return over(get_train_dataloader=get_train_dataloader)


def one_epoch(cls, **options):
    return steps_of(train(cls, num_train_epochs=1, **options))


class Backwards(SequentialSampler):
    def __iter__(self):
        return reversed(range(SIZE))


class Sorting(BatchSampler):
    def __iter__(self):
        return map(sorted, super().__iter__())


class Twice(DataLoader):
    def __iter__(self):
        return (batch for batch in super().__iter__() for _ in range(2))


class Wrapper:
    def __init__(self, loader):
        self.loader = loader

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        return iter(self.loader)


def check_a_base_class_that_owns_its_batching_is_refused_by_name():
    def inner_loader(self, dataset, **_):
        return self.accelerator.prepare(DataLoader(dataset, 4, sampler=Backwards(dataset)))

    cases = [
        ("Backwards", sampling(Backwards)),
        ("WeightedRandomSampler", sampling(lambda _: WeightedRandomSampler([1] * SIZE, SIZE))),
        ("SubsetRandomSampler", sampling(lambda _: SubsetRandomSampler(range(9)))),
        ("RandomSampler", sampling(lambda data: RandomSampler(data, replacement=True))),
        ("RandomSampler", sampling(lambda data: RandomSampler(data, num_samples=9))),
        ("SequentialSampler", sampling(lambda _: SequentialSampler(range(9)))),
        ("Backwards", over(_get_dataloader=inner_loader)),
        ("Backwards", loading(lambda data: DataLoader(data, 4, sampler=Backwards(data)))),
        ("Sorting", loading(lambda d: DataLoader(d, batch_sampler=Sorting(range(SIZE), 4, False)))),
        ("list", loading(lambda data: DataLoader(data, batch_sampler=[[0], [1]]), False)),
        ("batch_size=None", loading(lambda data: DataLoader(data, None), False)),
        ("Twice", loading(lambda data: Twice(data, 4), False)),
        ("Wrapper", loading(lambda data: Wrapper(DataLoader(data, 4)), False)),
    ]
    for name, cls in cases:
        for sampler in (None, SAMPLERS["mixture"]()):
            with pytest.raises(TypeError, match=f"Theirs .*{name}.* without TrainerMixin"):
                train(cls, sampler=sampler)
    cls = over(_get_eval_sampler=lambda self, dataset: SubsetRandomSampler(range(3)))
    for method in (cls.evaluate, cls.predict):
        with pytest.raises(TypeError, match=r"Theirs .*SubsetRandomSampler"):
            method(cls(Echo(), arguments()), rows(9))


def check_a_harmless_override_works():
    def delegating(name):
        def method(self, *args):
            return getattr(transformers.Trainer, name)(self, *args)

        return method

    names = ("_get_train_sampler", "_get_eval_sampler", "get_train_dataloader")
    polite = over(**{name: delegating(name) for name in names})
    for cls in (
        polite,
        sampling(RandomSampler),
        loading(lambda data: DataLoader(data, 4, shuffle=True)),
        loading(lambda data: DataLoader(data, 4, sampler=DistributedSampler(data)), False),
    ):
        assert_stream(one_epoch(cls), SHUFFLED, 4 * world())
        steps = one_epoch(cls, sampler=SAMPLERS["mixture"]())
        assert_stream(steps, global_order("mixture"), 4 * world())
    for strategy in ("random", "group_by_length"):
        trainer = polite(Echo(), arguments(train_sampling_strategy=strategy))
        assert flatten(trainer.predict(rows(9)).predictions) == list(range(9))


def check_what_a_base_class_asks_for_is_kept():
    in_order = list(range(SIZE))
    for cls in (sampling(SequentialSampler), loading(lambda data: DataLoader(data, 4))):
        assert_stream(one_epoch(cls), in_order, 4 * world())
    larger = loading(lambda data: DataLoader(data, 10, shuffle=True, drop_last=True))
    assert one_epoch(larger) == chunks(SHUFFLED[:40], 20)
    fewer = loading(lambda data: DataLoader(data[:24], 4))
    assert one_epoch(fewer) == chunks(in_order[:24], 8)

    def batches(data):
        batch_sampler = shardeck.DistributedBatchSampler(SAMPLERS["mixture"](), 4)
        return DataLoader(data, batch_sampler=batch_sampler)

    for cls in (sampling(lambda _: SAMPLERS["mixture"]()), loading(batches)):
        assert_stream(one_epoch(cls), global_order("mixture"), 4 * world())
    for cls in (sampling(SequentialSampler), sampling(lambda _: SAMPLERS["blocks"]())):
        with pytest.raises(TypeError, match=r"Theirs .* train_sampler"):
            train(cls, sampler=SAMPLERS["mixture"]())


def check_a_loader_that_every_process_reads_whole_is_refused():
    cls = loading(lambda data: DataLoader(data, 4, shuffle=True), False)
    with pytest.raises(ValueError, match=r"Theirs .* every process"):
        one_epoch(cls)
    assert_stream(one_epoch(cls, sampler=SAMPLERS["shuffle"]()), SHUFFLED, 4 * world())

    def over_ours(**options):
        sampler = shardeck.DistributedSampler(SIZE, **options)
        return loading(lambda data: DataLoader(data, 4, sampler=sampler), False)

    assert_stream(one_epoch(over_ours()), SHUFFLED, 4 * world())
    assert flatten(train(over_ours(num_replicas=1), num_train_epochs=1)) == SHUFFLED


def check_the_mixin_listed_last_is_refused():
    for base in (transformers.Trainer, transformers.Seq2SeqTrainer):
        with pytest.raises(TypeError, match=r"list TrainerMixin first"):
            type("Late", (base, TrainerMixin), {})


def check_a_class_above_the_mixin():
    class OwnSampler(Trainer):
        def _get_train_sampler(self, dataset=None):
            return SAMPLERS["mixture"]()

    assert_stream(one_epoch(OwnSampler), global_order("mixture"), 4 * world())
    with pytest.raises(TypeError, match=r"OwnSampler .* train_sampler"):
        train(OwnSampler, sampler=shardeck.DistributedBatchSampler(SAMPLERS["shuffle"](), 4))

    class OwnLoader(Trainer):
        def get_train_dataloader(self):
            return self.accelerator.prepare(DataLoader(self.train_dataset[:48], 4))

    assert one_epoch(OwnLoader) == chunks(list(range(48)), 8)
    with pytest.raises(TypeError, match=r"OwnLoader.* train_sampler"):
        train(OwnLoader, sampler=SAMPLERS["mixture"]())

    class OwnLoaderOverOurs(Trainer):
        def get_train_dataloader(self):
            loader = DataLoader(self.train_dataset, 4, sampler=self._get_train_sampler())
            return self.accelerator.prepare(loader)

    steps = one_epoch(OwnLoaderOverOurs, sampler=SAMPLERS["mixture"]())
    assert_stream(steps, global_order("mixture"), 4 * world())


def check_a_wrapper_around_our_loader_resumes():
    class Wrapping(Trainer):
        def get_train_dataloader(self):
            return Wrapper(super().get_train_dataloader())

    options = {"folder": "wrapped", "save_strategy": "steps", "save_steps": 9}
    whole = train(Wrapping, **options)
    assert whole == train()
    assert train(Wrapping, "wrapped/checkpoint-9", **options) == whole[9:]


def check_a_wrapper_of_another_length_cannot_save():
    class Doubled(Wrapper):
        def __len__(self):
            return 2 * len(self.loader)

        def __iter__(self):
            return (batch for batch in self.loader for _ in range(2))

    class Doubling(Trainer):
        def get_train_dataloader(self):
            return Doubled(super().get_train_dataloader())

    with pytest.raises(ValueError, match="Doubled of another length"):
        train(Doubling, save_strategy="steps")
    assert train(Doubling, save_strategy="no")[::2] == train()


def check_an_evaluation_loop_of_ones_own_may_not_count_repeats():
    def predictions(gather, size):
        def evaluation_loop(self, loader, **_):
            found = [getattr(self.accelerator, gather)(batch["labels"][:, 0]) for batch in loader]
            return EvalLoopOutput(torch.cat(found), None, {}, len(loader.dataset))

        trainer = over(evaluation_loop=evaluation_loop)(Echo(), arguments())
        return trainer.predict(rows(size)).predictions.tolist()

    with pytest.raises(RuntimeError, match=r"Theirs.* twice: .*gather_for_metrics"):
        predictions("gather", 27)
    assert predictions("gather_for_metrics", 27) == list(range(27))
    assert predictions("gather", 32) == list(range(32))


def check_a_stock_trainer_resumes_an_unprepared_loader():
    class Unprepared(transformers.Trainer):
        def get_train_dataloader(self):
            return shardeck.DataLoader(self.train_dataset, 4, shuffle=True)

    whole = train(Unprepared, folder="unprepared", save_strategy="steps", save_steps=9)
    assert train(Unprepared, "unprepared/checkpoint-9") == whole[9:]


def check_a_transformers_without_an_overridden_method_is_refused():
    with mock.patch.object(transformers.Trainer, "_prepare_for_training"):
        del transformers.Trainer._prepare_for_training
        with pytest.raises(TypeError, match=r"transformers 5.* no _prepare_for_training"):
            Trainer(Echo(), arguments())
        transformers.Trainer._prepare_for_training = None  # for the patch to put back
