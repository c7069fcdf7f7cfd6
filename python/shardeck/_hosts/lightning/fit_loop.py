"""Lightning's fit loop, as one of its training loaders finds it on the call stack."""

from dataclasses import dataclass
from typing import Any

from shardeck._base.checks import warn
from shardeck._hosts.lightning.internals import TRAINERS
from shardeck._hosts.stack import NEAR, callers
from shardeck._run.host import Hosted, reader_of
from shardeck._run.reader import LoaderReader, Reader

TRAINER_LOOPS = tuple(f"{package}.loops" for package in TRAINERS)
_FIT_LOOPS = tuple(f"{loops}.fit_loop" for loops in TRAINER_LOOPS)


@dataclass
class Memory:
    """What outlasts a loader, which Lightning may replace before it has read a batch."""

    #: The checkpoint's state, and whether some loader has begun a pass from it, or refused it.
    state: dict[str, Any] | None = None
    has_continued: bool = False
    was_refused: bool = False
    #: How far Lightning's epoch is ahead of the loader's. Under `max_steps`, a resume can make it
    #: count an epoch that it never runs, and following it would skip that epoch's data.
    lead: int | None = None
    #: The reader that began the latest pass.
    latest: LoaderReader | None = None


def _memories(loop: Any) -> dict[int, Memory]:
    """For each stateful loader, by number. They are kept on the loop, so that they go with it."""
    states = loop._combined_loader_states_to_load  # noqa: SLF001 (kept nowhere else)
    known, memories = vars(loop).get("_shardeck", ([], {}))
    if states and states is not known:
        known, memories = states, dict(enumerate(map(Memory, states)))
    vars(loop)["_shardeck"] = known, memories
    return memories  # type: ignore[no-any-return]


class Training:
    """One of our loaders, in the fit loop that trains on it."""

    def __init__(self, loop: Any, loader: Any) -> None:
        self.loop, self.loader, self.trainer = loop, loader, loop.trainer
        self.reader: LoaderReader = reader_of(loader)  # type: ignore[assignment]
        self.batches = loop.epoch_loop.batch_progress
        stateful = [other for other in _loaders(loop) if hasattr(other, "load_state_dict")]
        self.memory = _memories(loop).setdefault(stateful.index(loader), Memory())

    @property
    def counted(self) -> int:
        """The batches of this epoch that Lightning has trained on."""
        return int(self.batches.current.processed)

    @property
    def is_alone(self) -> bool:
        return len(_loaders(self.loop)) == 1

    @property
    def is_short(self) -> bool:
        return bool(len(self.loader) < self.loop.max_batches)

    @property
    def goes_round(self) -> bool:
        """Whether it starts over beside a longer loader, so Lightning's epoch is not its own."""
        mode = _combined(self.loop)._mode  # noqa: SLF001 (kept nowhere else)
        return not self.is_alone and mode == "max_size_cycle" and self.is_short

    @property
    def is_limited(self) -> bool:
        return repr(self.trainer.limit_train_batches) != "1.0"  # 1 would be one batch

    @property
    def has_had_last_batch(self) -> bool:
        return bool(self.batches.is_last_batch and self.counted == self.batches.current.ready)

    def recount(self, counted: int) -> None:
        counts, shift = self.batches.current, counted - self.counted
        for name, count in counts.state_dict().items():
            setattr(counts, name, count + shift)

    def mend_old_counts(self) -> None:
        """A checkpoint's, which Lightning before 2.5 takes up wrongly."""
        if not self.loop.restarting or hasattr(
            self.loop.epoch_loop, "restarted_on_train_batch_end"
        ):
            return
        if self.batches.current.completed == self.counted - 1:  # saved as its step ended
            self.batches.increment_completed()
        self.batches.is_last_batch = self.has_had_last_batch

    def continue_checkpoint(self) -> None:
        """Lightning loads no state between epochs, nor into a loader that it built beforehand."""
        if self.memory.state is not None and not self.memory.has_continued:
            self.loader.load_state_dict(self.memory.state)


def _combined(loop: Any) -> Any:
    return getattr(loop, "_combined_loader", None)  # the Trainer shows only what it holds


def _loaders(loop: Any) -> list[Any]:
    return list(getattr(_combined(loop), "flattened", ()))


def _training(loop: Any, reader: Reader) -> Training | None:
    """For a loader's reader, or for its sampler's."""
    for loader in _loaders(loop):
        own = reader_of(loader) if isinstance(loader, Hosted) else None
        if own and own.in_loader and reader in (own, own.sampler_reader):
            return Training(loop, loader)
    return None


def calling(reader: Reader, method: str) -> Training | None:
    """The loader's training, if this method of the fit loop is what calls it."""
    for frame in callers(*_FIT_LOOPS, depth=NEAR):
        if frame.f_code.co_name == method:
            return _training(frame.f_locals["self"], reader)
    return None


def fetching(reader: LoaderReader) -> Training | None:
    """The loader's training, if the batch is for that. A hook or validation may read one too."""
    frames = list(callers(*TRAINER_LOOPS))
    modules = [frame.f_globals["__name__"].rpartition(".")[2] for frame in frames]
    if modules[:1] != ["fetchers"] or "evaluation_loop" in modules or "fit_loop" not in modules:
        return None
    return _training(frames[modules.index("fit_loop")].f_locals["self"], reader)


def is_saving_mid_batch(reader: LoaderReader) -> bool:
    """Whether a checkpoint is being saved with a batch untrained, as after an error or Ctrl-C."""
    training = calling(reader, "on_save_checkpoint")
    if training is None or training.batches.current.ready <= training.counted:
        return False
    return training.is_alone or training.goes_round or training.counted < len(training.loader)


def restoring(reader: Reader) -> Training | None:
    """For a load. It also keeps the checkpoint's states, which Lightning is about to drop."""
    return calling(reader, "_load_combined_loader_states")


def warn_of_foreign_resume() -> None:
    """For a resume through torchdata's loader, whose counts nothing here can correct."""
    loop = next((frame.f_locals["self"] for frame in callers(*_FIT_LOOPS)), None)
    if loop is not None and loop.max_steps != -1:
        warn("under max_steps, Lightning's resume can skip an epoch: use shardeck.DataLoader")
