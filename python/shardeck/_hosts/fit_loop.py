"""Keeping our loader in step with the counts of Lightning's fit loop, across checkpoints."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from shardeck._base.checks import warn
from shardeck._hosts.stack import NEAR, callers
from shardeck._run.host import Hosted, layout_of, reader_of
from shardeck._run.reader import LoaderReader, Reader

TRAINER_LOOPS = ("lightning.pytorch.loops", "pytorch_lightning.loops")
_ADD_CALLBACK = "Add shardeck.integrations.lightning.ElasticResume() to the Trainer's callbacks"
_FIT_LOOPS = tuple(f"{loops}.fit_loop" for loops in TRAINER_LOOPS)


@dataclass
class _Run:
    """What outlasts a loader, which Lightning may replace before it has read a batch."""

    #: The checkpoint's states, and the numbers of the loaders that have continued from theirs.
    states: list[dict[str, Any]] = field(default_factory=list)
    continued: set[int] = field(default_factory=set)
    #: How far Lightning's epoch is ahead of each loader's. Under `max_steps`, a resume can make it
    #: count an epoch that it never runs, and following it would skip that epoch's data.
    leads: dict[int, int] = field(default_factory=dict)


_RUNS: "WeakKeyDictionary[Any, _Run]" = WeakKeyDictionary()


def _run_of(loop: Any) -> _Run:
    run = _RUNS.get(loop)
    states = loop._combined_loader_states_to_load  # noqa: SLF001 (kept nowhere else)
    if run is None or (states and states is not run.states):
        run = _RUNS[loop] = _Run(states)
    return run


def _loaders(loop: Any) -> list[Any]:
    return list(getattr(getattr(loop, "_combined_loader", None), "flattened", ()))


def _stateful_loaders(loop: Any) -> list[Any]:
    return [loader for loader in _loaders(loop) if hasattr(loader, "load_state_dict")]


def _readers(loop: Any) -> list[object]:
    """For each loader whose state a checkpoint holds, its reader if it is ours."""
    return [isinstance(loader, Hosted) and reader_of(loader) for loader in _stateful_loaders(loop)]


def _loop_calling(reader: Reader, method: str) -> Any:
    """The fit loop, if this method of it is what calls its training loader."""
    for frame in callers(*_FIT_LOOPS, depth=NEAR):
        if frame.f_code.co_name == method and reader in _readers(frame.f_locals["self"]):
            return frame.f_locals["self"]
    return None


def _loop_fetching(reader: LoaderReader) -> Any:
    """The fit loop, if it wants a batch to train on. A hook or validation may read one too."""
    frames = list(callers(*TRAINER_LOOPS))
    modules = [frame.f_globals["__name__"].rpartition(".")[2] for frame in frames]
    if modules[:1] != ["fetchers"] or "evaluation_loop" in modules or "fit_loop" not in modules:
        return None
    loop = frames[modules.index("fit_loop")].f_locals["self"]
    return loop if reader in _readers(loop) else None


def is_saving_mid_batch(reader: LoaderReader) -> bool:
    """Whether a checkpoint is being saved with a batch untrained, as after an error or Ctrl-C."""
    loop = _loop_calling(reader, "on_save_checkpoint")
    counts = loop and loop.epoch_loop.batch_progress.current
    return loop is not None and counts.ready > counts.processed


@contextmanager
def loading(reader: Reader) -> Iterator[None]:
    """Around a load. If the checkpoint's epoch is over, the next may well be of other data."""
    loop = _loop_calling(reader, "_load_combined_loader_states")
    if loop is not None:
        _run_of(loop)
    try:
        yield
    except ValueError:
        counts = loop and loop.epoch_loop.batch_progress
        if not (loop and counts.is_last_batch and counts.current.processed == counts.current.ready):
            raise


def warn_of_foreign_resume() -> None:
    """For a resume through torchdata's loader, whose counts nothing here can correct."""
    loop = next((frame.f_locals["self"] for frame in callers(*_FIT_LOOPS)), None)
    if loop is not None and loop.max_steps != -1:
        warn("under max_steps, Lightning's resume can skip an epoch: use shardeck.DataLoader")


def follow(reader: LoaderReader) -> bool:
    """Before a pass: puts a training loader where Lightning is, or raises.

    False if Lightning asks for a batch of an epoch that is over, as it may after a resume.
    """
    loop = _loop_fetching(reader)
    if loop is None:
        return True
    counted = loop.epoch_loop.batch_progress.current.processed
    if counted >= loop.max_batches:
        return False
    run, number = _run_of(loop), _readers(loop).index(reader)
    loader, epoch = _stateful_loaders(loop)[number], loop.epoch_progress.current.processed
    if number < len(run.states) and number not in run.continued:
        _continue_from(run.states[number], loader, counted)
        run.continued.add(number)
    if len(loader) < loop.max_batches:
        return True  # It goes round beside a longer loader, so the counts are not its own.
    loaded = reader.cursor.resuming
    if loaded is not None and (reader.cursor.current is None or number not in run.leads):
        is_left = bool(loaded.position) and not loaded.finished and not counted
        is_left &= epoch > loaded.epoch
        if is_left and repr(loop.trainer.limit_train_batches) == "1.0":
            warn(
                f"Lightning skips the rest of the epoch in which this run stopped. {_ADD_CALLBACK}"
            )
        run.leads[number] = epoch - loaded.epoch - (loaded.finished or is_left)
    if lead := run.leads.get(number):
        loader.set_epoch(epoch - lead)
    if counted != (done := reader.steps_done(layout_of(loader))):
        is_alone = len(_loaders(loop)) == 1
        raise ValueError(
            f"Lightning resumes at batch {counted} of the epoch, but the data resumes at batch "
            f"{done}, so samples would be skipped. Has the global batch size changed? "
            + (_ADD_CALLBACK if is_alone else "With several loaders, it must stay as it was")
        )
    return True


def _continue_from(state: dict[str, Any], loader: Any, counted: int) -> None:
    """Lightning loads no state between epochs, nor into a loader that it has rebuilt."""
    try:
        loader.load_state_dict(state)
    except (TypeError, ValueError) as error:
        if counted:
            raise
        # New data for a new epoch is legitimate, and Lightning has no other way to ask for it.
        warn(f"this epoch does not continue the checkpoint's data ({error})")
