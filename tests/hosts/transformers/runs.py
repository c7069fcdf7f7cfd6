"""Pretraining under transformers' Trainer: schedules, seeds, token files, groups and repeats."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import transformers
from support.corpora import numbered
from support.for_workers import NoisyTokens
from support.ranks import everyone, steps_of
from support.streams import SIZE, by_step, flatten, global_order

import shardeck
from hosts.transformers.parts import Echo, arguments, llama, rows, train
from shardeck.integrations.transformers import Trainer

RUN = flatten(global_order("shuffle", epoch) for epoch in range(5))
SAVING = {"save_strategy": "steps", "save_steps": 4}


def scheduled(batch_size, global_batch_size, num_updates=11):
    sampler = shardeck.DistributedSampler(SIZE)
    return shardeck.ScheduledBatchSampler(sampler, batch_size, global_batch_size, num_updates)


def updates_of(trained, accumulation=1):
    steps = steps_of(trained)
    return [sorted(flatten(steps[at:][:accumulation])) for at in range(0, len(steps), accumulation)]


def cut(sizes):
    ends = np.cumsum(sizes)
    return [sorted(RUN[end - size : end]) for size, end in zip(sizes, ends, strict=True)]


def check_a_constant_schedule_is_exact_and_resumes_at_another_global_batch():
    options = {"folder": "constant", "gradient_accumulation_steps": 2, **SAVING}
    assert updates_of(train(sampler=scheduled(3, 12), **options), 2) == cut([12] * 11)
    assert updates_of(train(sampler=scheduled(3, 12), max_steps=5, **options), 2) == cut([12] * 5)

    resume = {"resume": "constant/checkpoint-8"}
    rest = train(sampler=scheduled(2, 12), gradient_accumulation_steps=3, **resume)
    assert updates_of(rest, 3) == cut([12] * 11)[8:]
    rest = train(sampler=scheduled(2, 20, 13), gradient_accumulation_steps=5, **resume)
    assert updates_of(rest, 5) == cut([12] * 8 + [20] * 5)[8:]
    rest = train(sampler=scheduled(2, [(0, 12), (8, 4)]), **resume)
    assert updates_of(rest) == cut([12] * 8 + [4] * 3)[8:]
    assert not train(sampler=scheduled(6, 12), resume="constant/checkpoint-11")


def check_a_recipes_stages_have_the_updates_of_their_own_loaders():
    if not dist.get_rank():
        shardeck.Corpus.write(
            "staged", np.random.default_rng(0).integers(20, size=(99, 7)), "uint8"
        )
    dist.barrier()
    same = {"tokens": 64, "batch_tokens": 32, "weights": {"web": 1}}
    stages = [{"name": f"of_{length}", "seq_len": length, **same} for length in (4, 8)]
    recipe = shardeck.Recipe({"sources": {"web": {"path": "staged"}}, "stages": stages})
    state = None
    for accumulation in (2, 1):
        loader, model, seen = recipe.stages(state)[0].loader(2), llama(), []
        settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": accumulation}
        settings |= {"data_seed": None, **SAVING}
        model.get_input_embeddings().register_forward_pre_hook(
            lambda module, ids, seen=seen: seen.append(ids[0].tolist()) if module.training else None
        )
        Trainer(model, arguments("stages", **settings), train_dataset=recipe).train(bool(state))
        assert seen == [batch["input_ids"].tolist() for batch in loader]
        state = loader.state_dict()
        dist.barrier()


def check_a_ramp_of_whole_batches_is_exact():
    ramp, sizes = [(0, 4), (3, 10), (6, 16)], [4] * 3 + [10] * 3 + [16] * 5
    options = {"folder": "ramp", "dataloader_num_workers": 1, **SAVING}
    assert updates_of(train(sampler=scheduled(None, ramp), **options)) == cut(sizes)
    rest = train(sampler=scheduled(None, ramp), resume="ramp/checkpoint-4", **options)
    assert updates_of(rest) == cut(sizes)[4:]


def check_skips_before_the_run_and_inside_it():
    class Skip(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, train_dataloader, **_):
            if state.global_step == 4:
                train_dataloader.skip(range(7, 9))

    sampler, model = scheduled(3, 12), Echo()
    sampler.skip([0, 2])
    settings = arguments("skips", gradient_accumulation_steps=2, **SAVING)
    Trainer(
        model, settings, train_dataset=rows(SIZE), train_sampler=sampler, callbacks=[Skip()]
    ).train()
    dist.barrier()
    kept = [cut([12] * 11)[update] for update in (1, 3, 4, 5, 6, 9, 10)]
    assert updates_of(model.trained, 2) == kept
    assert json.loads(Path("skips/checkpoint-7/trainer_state.json").read_text())["global_step"] == 7
    rest = train(sampler=scheduled(6, 12), resume="skips/checkpoint-4")
    assert updates_of(rest) == kept[4:]


def check_a_run_that_starts_over():
    sampler = scheduled(4, 8, 6)
    for _ in range(2):
        assert updates_of(train(sampler=sampler, folder="over", **SAVING)) == cut([8] * 6)
    rest = train(sampler=scheduled(4, 8, 6), resume="over/checkpoint-4", ignore_data_skip=True)
    assert updates_of(rest) == cut([8] * 2)
    with pytest.raises(ValueError, match=r"train_sampler.* its kind is 'scheduled'"):
        train(resume="over/checkpoint-4")


def check_a_schedule_that_the_trainer_cannot_follow_is_refused():
    cases = [
        ("update 0 .* set gradient_accumulation_steps=3", scheduled(2, 12), {}),
        ("update 6 .* 4 batches .* batch_size=None", scheduled(2, [(0, 4), (6, 16)]), {}),
        (
            "set gradient_accumulation_steps=1",
            scheduled(None, 8),
            {"gradient_accumulation_steps": 2},
        ),
        ("max_steps is 12, .* num_updates=11", scheduled(2, 4), {"max_steps": 12}),
        ("num_train_epochs=2 cannot apply", scheduled(2, 4), {"num_train_epochs": 2}),
    ]
    for message, sampler, options in cases:
        with pytest.raises(ValueError, match=message):
            train(sampler=sampler, **options)


class Keeping(Trainer):
    def training_step(self, model, inputs, *rest):
        loss = super().training_step(model, inputs, *rest)
        self.seen.append((inputs, loss))
        return loss


def batches_seen(model, data, resume=None, extra=(), **options):
    trainer = Keeping(model, arguments(**options), train_dataset=data, **dict(extra))
    trainer.seen = []
    trainer.train(resume)
    dist.barrier()
    return trainer.seen


def check_seeded_samples_are_the_same_across_a_resume():
    def samples(resume=None, seed_samples=True, **options):
        extra = {"seed_samples": seed_samples}
        seen = batches_seen(Echo(), NoisyTokens(), resume, extra, num_train_epochs=2, **options)
        return by_step(everyone([inputs["input_ids"].tolist() for inputs, _ in seen]))

    whole = samples(folder="seeded", **SAVING)
    alone = shardeck.DataLoader(NoisyTokens(), 8, shuffle=True, num_replicas=1, seed_samples=True)
    assert whole[:6] == [sorted(batch["input_ids"].tolist()) for batch in alone][:6]
    assert len({tuple(row) for row in flatten(whole)}) >= 2 * SIZE
    assert samples("seeded/checkpoint-8", dataloader_num_workers=2) == whole[8:]
    assert samples("seeded/checkpoint-8", seed_samples=False) != whole[8:]

    trainer = Trainer(Echo(), arguments(), seed_samples=True)
    first, second = (trainer.predict(NoisyTokens()).predictions.tolist() for _ in range(2))
    assert first == second

    class OwnLoader(Trainer):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader(self.train_dataset)

    with pytest.raises(TypeError, match=r"OwnLoader .* seed_samples"):
        OwnLoader(Echo(), arguments(), train_dataset=NoisyTokens(), seed_samples=True).train()


def sequences(name, lengths, **options):
    documents = numbered(lengths)
    corpus = shardeck.Corpus.write(f"{name}{dist.get_rank()}", documents, "int32")
    return shardeck.Sequences(corpus, 6, **options)


def check_laps_reach_sequences():
    lengths = [3 + document * 5 % 11 for document in range(13)]
    data = sequences("text", lengths, style="transformers")
    plain = shardeck.Sequences(data.corpus, 6)
    alone = shardeck.DataLoader(plain, 8, shuffle=True, drop_last=True, num_replicas=1)
    expected = [batch for _ in range(3) for batch in alone]
    options = {"dataloader_drop_last": True, "learning_rate": 0, "save_strategy": "steps"}
    options |= {"save_steps": 3, "folder": "laps"}
    workers = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
    for resume, more in ((None, {}), (None, workers), ("laps/checkpoint-3", {})):
        model = llama(sum(lengths))
        seen = batches_seen(model, data, resume, **options, **more)
        found = by_step(everyone([inputs["input_ids"].tolist() for inputs, _ in seen]))
        assert (
            found == [sorted(batch["input_ids"].tolist()) for batch in expected][3 * bool(resume) :]
        )
    assert len(expected) == 6
    assert len({tuple(batch["input_ids"].flatten().tolist()) for batch in expected}) == 6

    # The loss is over all of the plain targets, the last one of each sequence included.
    last = expected[-1]
    logits = model(input_ids=last["input_ids"], position_ids=last["position_ids"]).logits
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), last["targets"].flatten())
    assert np.mean(everyone(seen[-1][1].item())) == pytest.approx(loss.item(), rel=1e-5)

    other = sequences("other", [*lengths[:-1], lengths[-1] + 1], style="transformers")
    with pytest.raises(ValueError, match="state belongs to other data"):
        batches_seen(model, other, "laps/checkpoint-3", **options)


def check_varlen_trains_and_evaluates_as_rows_do():
    def results(varlen):
        lengths = [3 + document * 5 % 11 for document in range(13)]
        data = sequences("varlen", lengths, style="transformers", varlen=varlen)
        settings = arguments(per_device_eval_batch_size=7, max_steps=3)
        trainer = Trainer(llama(sum(lengths)), settings, train_dataset=data)
        loss, predicted = trainer.train().training_loss, trainer.predict(data)
        assert predicted.predictions.shape[:2] == (len(data), 6) == (16, 6)
        return loss, predicted.metrics["test_loss"], predicted.predictions, predicted.label_ids

    torch.testing.assert_close(results(True), results(False), atol=1e-4, rtol=0)


def check_laps_reach_a_mixture_of_sequences_in_a_scheduled_run():
    def run(**topology):
        sources = {
            "long": sequences("long", [9] * 12, style="transformers"),
            "short": sequences("short", [5] * 4, style="transformers"),
        }
        mixture = shardeck.MixtureSampler(sources, {"long": 1, "short": 1}, **topology)
        return mixture.concat("source"), shardeck.ScheduledBatchSampler(mixture, None, 8, 5)

    data, batches = run(num_replicas=1)
    alone = shardeck.DataLoader(data, batch_sampler=batches)
    data, batches = run()
    seen = batches_seen(llama(108), data, extra={"train_sampler": batches})
    found = by_step(everyone([inputs["input_ids"].tolist() for inputs, _ in seen]))
    assert found == [sorted(batch["input_ids"].tolist()) for batch in alone]
    assert "source" not in seen[0][0]


def check_grouped_batches_and_repeats_train_and_resume():
    def grouped(**topology):
        sampler, groups = shardeck.DistributedSampler(SIZE, **topology), np.arange(SIZE) % 3
        return shardeck.GroupedBatchSampler(sampler, groups, 4, steps_per_epoch=6)

    def repeated(**topology):
        sampler = shardeck.RepeatedSampler(shardeck.DistributedSampler(SIZE, **topology), 2)
        return shardeck.DistributedBatchSampler(sampler, 4, drop_last=True)

    for make in (grouped, repeated):
        options = {"folder": make.__name__, "num_train_epochs": 2, **SAVING}
        whole = train(sampler=make(), **options)
        loader = shardeck.DataLoader(range(SIZE), batch_sampler=make())
        assert whole == [batch.tolist() for _ in range(2) for batch in loader]
        resume = f"{make.__name__}/checkpoint-8"
        assert train(sampler=make(), resume=resume, **options) == whole[8:]
