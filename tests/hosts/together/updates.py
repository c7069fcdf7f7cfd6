"""A ScheduledBatchSampler under accelerate, Fabric and Lightning's Trainer."""

from itertools import islice

import lightning
import pytest
import torch
import torch.distributed as dist
from support.ranks import everyone, world
from support.streams import SIZE, flatten, global_order
from torch.utils.data import DataLoader as TorchLoader

from hosts.accelerate.parts import accelerator_with
from hosts.lightning.parts import Recorder, SaveEverywhere, trainer
from shardeck import BatchSchedule, DataLoader, DistributedSampler, ScheduledBatchSampler
from shardeck.integrations.accelerate import prepare
from shardeck.integrations.lightning import ElasticResume

RAMP, UPDATES = [(0, 4), (3, 12), (6, 8)], 9
ORDER = flatten(global_order("shuffle", epoch) for epoch in range(3))


def loader_of(size=2, schedule=RAMP, updates=UPDATES, make=DataLoader, **options):
    batches = ScheduledBatchSampler(DistributedSampler(SIZE), size, schedule, updates)
    return make(range(SIZE), batch_sampler=batches, **options)


def expected(schedule=RAMP, updates=range(UPDATES)):
    before = BatchSchedule(schedule).samples_before
    return [sorted(ORDER[before(update) : before(update + 1)]) for update in updates]


def joined(updates):
    """This rank's rows in each update, with the other ranks'."""
    return [sorted(flatten(shares)) for shares in zip(*everyone(updates), strict=True)]


def mean_model():
    """Each of its updates subtracts the mean of the update's indices from its weight."""
    model = torch.nn.Linear(1, 1, bias=False, dtype=torch.float64)
    torch.nn.init.zeros_(model.weight)
    return model, torch.optim.SGD(model.parameters(), lr=1)


def loss_of(model, batch):
    return model(batch[:, None].double()).mean()


def assert_trained_on(model, updates):
    weight = next(model.parameters()).item()
    assert weight == pytest.approx(-sum(sum(rows) / len(rows) for rows in updates))


def start_accelerate(size=2, accumulation=1, **options):
    accelerator = accelerator_with(accumulation)
    loader = prepare(accelerator, loader_of(size, **options))
    return accelerator, *accelerator.prepare(*mean_model()), loader


def accumulate(accelerator, model, optimizer, batches, inner=()):
    updates, rows = [], []
    for batch in batches:
        for _ in inner:  # It is at its end.
            with accelerator.accumulate(model):
                accelerator.backward(loss_of(model, batch))
                optimizer.step()
                optimizer.zero_grad()
        rows += batch.tolist()
        if accelerator.sync_gradients:
            updates, rows = [*updates, rows], []
    return joined(updates)


def check_accumulate_follows_a_ramp_and_its_resume():
    accelerator, model, optimizer, loader = start_accelerate(num_workers=1)
    inner = prepare(accelerator, DataLoader(range(world())), checkpoint=False)
    assert loader.peek().tolist() == ORDER[2 * dist.get_rank() :][:2]
    # The last of these batches is inside update 4, whose gradients no checkpoint holds.
    assert accumulate(accelerator, model, optimizer, islice(loader, 7), inner) == expected()[:4]
    accelerator.save_state("ramp")
    dist.barrier()
    for size, accumulation in ((2, 1), (1, 5), (None, 1)):
        accelerator, model, optimizer, loader = start_accelerate(size, accumulation)
        accelerator.load_state("ramp")
        assert accumulate(accelerator, model, optimizer, loader, [0]) == expected()[4:]
        assert_trained_on(model, expected())
        assert accelerator.gradient_accumulation_steps == accumulation


def check_accumulate_follows_the_loader_that_was_given_to_the_helper():
    accelerator, loader = accelerator_with(), loader_of()
    prepare(accelerator, loader)
    model, optimizer = accelerator.prepare(*mean_model())
    assert accumulate(accelerator, model, optimizer, loader, [0]) == expected()
    assert_trained_on(model, expected())


def check_a_rollback_inside_an_update_with_the_documented_scheduler():
    accelerator = accelerator_with()
    accelerator.step_scheduler_with_optimizer = False
    loader, (model, optimizer) = prepare(accelerator, loader_of()), mean_model()
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(loss_of(model, batch))
            optimizer.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:
            scheduler.step()
            if loader.update == 2:
                accelerator.save_state("before-spike")
                dist.barrier()
        elif loader.update == 4:
            accelerator.load_state("before-spike")
            loader.skip(4)
    assert_trained_on(model, expected(updates=[0, 1, 2, 3, 5, 6, 7, 8]))
    assert scheduler.state_dict()["last_epoch"] == 8  # whatever the number of processes


def check_the_helper_leaves_a_loop_that_accumulates_by_itself_alone():
    accelerator, model, optimizer, loader = start_accelerate()
    for batch in loader:
        accelerator.backward(loss_of(model, batch) / loader.accumulation)
        if loader.ends_update:
            optimizer.step()
            optimizer.zero_grad()
            if loader.update == 2:
                loader.skip(range(4, 6))
    assert_trained_on(model, expected(updates=[0, 1, 2, 3, 6, 7, 8]))


def check_accumulate_over_an_unprepared_loader_must_fit_its_schedule():
    for make in (DataLoader, TorchLoader):
        accelerator = accelerator_with(2)
        model, optimizer = accelerator.prepare(*mean_model())
        assert accumulate(
            accelerator, model, optimizer, loader_of(2, 8, make=make), [0]
        ) == expected(8)
        with pytest.raises(ValueError, match=r"1 batches a rank in update 0.*accelerate\.prepare"):
            accumulate(accelerator, model, optimizer, loader_of(make=make), [0])


def check_accelerate_refuses_the_rest_by_name():
    for make in (DataLoader, TorchLoader):
        with pytest.raises(ValueError, match=r"ScheduledBatchSampler.*accelerate\.prepare"):
            next(iter(accelerator_with().prepare(loader_of(make=make))))
    with pytest.raises(ValueError, match="split_batches=True cannot cut scheduled batches"):
        prepare(accelerator_with(split_batches=True), loader_of())


def check_fabric_follows_a_ramp_and_its_resume():
    fabric = lightning.Fabric(accelerator="cpu", devices=world(), strategy="ddp")
    fabric.launch()

    def run(size, steps, checkpoint=None):
        (model, optimizer), loader = fabric.setup(*mean_model()), loader_of(size, num_workers=1)
        batches, state = fabric.setup_dataloaders(loader), {"model": model, "loader": loader}
        if checkpoint:
            fabric.load(checkpoint, state)
        updates = {}
        for batch in islice(batches, steps):
            with fabric.no_backward_sync(model, not loader.ends_update):
                fabric.backward(loss_of(model, batch) / loader.accumulation)
            updates.setdefault(loader.update, []).extend(batch.tolist())
            if loader.ends_update:
                optimizer.step()
                optimizer.zero_grad()
        fabric.save(f"fabric-{size}.ckpt", state)
        return model, joined(list(updates.values()))

    assert run(2, 7)[1][:4] == expected()[:4]
    model, updates = run(1, None, "fabric-2.ckpt")
    assert updates == expected()[4:]
    assert_trained_on(model, expected())


class Stepping(Recorder):
    """Records the rows behind each optimizer step."""

    def __init__(self):
        super().__init__()
        self.updates, self.epochs = [], 0

    def on_before_optimizer_step(self, _):
        self.updates.append(flatten(self.trained))
        self.trained.clear()

    def on_train_epoch_start(self):
        self.epochs += 1


class Manual(Stepping):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.manual_backward(super().training_step(batch))
        if self.trainer.train_dataloader.ends_update:
            self.optimizers().step()


def fit(loader, checkpoint=None, model=None, accumulation=1, **options):
    model, validation = model or Stepping(), DataLoader(range(2), 1)
    options = {"accumulate_grad_batches": accumulation} | options
    trainer(**options).fit(model, loader, validation, ckpt_path=checkpoint)
    return joined(model.updates)


def check_the_trainer_runs_a_schedule_once_and_resumes_it():
    for limit in ({}, {"max_steps": UPDATES}, {"max_epochs": 1}):
        model, saver = Stepping(), SaveEverywhere("steady")
        whole = fit(loader_of(2, 8), None, model, 2, callbacks=[saver], **limit)
        assert whole == expected(8)
        assert (model.epochs, len(model.validated_after)) == (1, 1)
        # The first is saved inside update 4. Each is as far as some other batch size's whole run.
        for step, size, accumulation in ((4, 4, 1), (4, 1, 4), (8, 2, 2)):
            model, path = Stepping(), f"steady-batch-{step}.ckpt"
            assert fit(loader_of(size, 8), path, model, accumulation, **limit) == whole[step:]
            assert len(model.validated_after) == 1
    longer = fit(loader_of(2, 8, 12), "steady-epoch-9.ckpt", accumulation=2)
    assert longer == expected(8, range(9, 12))
    assert fit(loader_of(2, 8), "steady-epoch-9.ckpt", accumulation=2, max_steps=99) == []


def check_the_ramps_that_the_trainer_can_follow():
    for size, make in ((None, Stepping), (2, Manual)):
        assert fit(loader_of(size), None, make(), callbacks=[SaveEverywhere("ramp")]) == expected()
        rest = fit(loader_of(size), "ramp-batch-4.ckpt", make(), callbacks=[ElasticResume()])
        assert rest == expected()[4:]
    # A stop, and a resume under another accumulation, which does not divide the batches so far.
    schedule, stopped = [(0, 4), (3, 8)], trainer(max_steps=3)
    stopped.fit(Stepping(), loader_of(2, 4))
    stopped.save_checkpoint("stopped.ckpt")
    assert fit(loader_of(2, 8), "stopped.ckpt", accumulation=2) == expected(schedule)[3:]
    model, stopped.fit_loop.epoch_loop.max_steps = Stepping(), 5
    stopped.fit(model, loader_of(2, 4))
    assert joined(model.updates) == expected(4)[3:5]


def check_the_trainer_skips_updates():
    class Skipping(Stepping):
        def on_train_batch_end(self, *_):
            if loader.update == 3 and loader.ends_update:
                loader.skip([4, 8])

    loader, model = loader_of(2, 8, num_workers=1), Skipping()
    loader.skip(1)
    assert fit(loader, None, model, 2) == expected(8, [0, 2, 3, 5, 6, 7])
    assert len(model.validated_after) == 1


def check_the_trainers_estimate_of_its_steps_is_the_runs_updates():
    class Estimating(Stepping):
        def configure_optimizers(self):
            self.estimate = self.trainer.estimated_stepping_batches
            return super().configure_optimizers()

    for limit in ({"max_steps": UPDATES}, {"max_epochs": 1}):
        loader, model, saver = loader_of(2, 8), Estimating(), SaveEverywhere("estimate")
        loader.skip([1, 2])
        assert fit(loader, None, model, 2, callbacks=[saver], **limit)[1:] == expected(8)[3:]
        resumed = Estimating()
        assert fit(loader_of(2, 8), "estimate-batch-7.ckpt", resumed, 2, **limit) == []
        assert fit(loader_of(2, 8), "estimate-batch-3.ckpt", resumed, 2, **limit) == expected(8)[5:]
        assert model.estimate == resumed.estimate == UPDATES
    with pytest.raises(ValueError, match=r"would count 1000 epochs.* max_steps=9"):
        fit(loader_of(None), None, Estimating())


def check_the_trainer_refuses_the_rest_by_name():
    cases = [
        ("3 batches a rank in update 3, but accumulate_grad_batches=1", loader_of(), {}),
        ("2 batches a rank in update 0", loader_of(2, 8), {"accumulation": 3}),
        ("limit_train_batches=2", loader_of(None), {"limit_train_batches": 2}),
        ("only training loader", [loader_of(None), DataLoader(range(8))], {}),
        ("needs shardeck.DataLoader", loader_of(None, make=TorchLoader), {}),
    ]
    for message, loader, options in cases:
        with pytest.raises((TypeError, ValueError), match=message) as caught:
            fit(loader, use_distributed_sampler=False, **options)
        assert "ScheduledBatchSampler" in str(caught.value)
