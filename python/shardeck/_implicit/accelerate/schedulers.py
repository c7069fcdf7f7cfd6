"""Refuses a scheduler that was sized from `len(loader)` before `prepare`.

torch's loader counts all processes' batches until it is prepared, so accelerate steps a scheduler
once for each process. Ours always counts one process's, so such a scheduler would end early.
"""

import dis
import inspect
import sys
from contextlib import suppress
from functools import partial
from types import CodeType
from typing import Any
from weakref import WeakKeyDictionary, ref

from shardeck._plans import Layout
from shardeck._run import Dealer, Run

_HORIZONS = ("total_iters", "T_max", "total_steps", "total_num_steps", "step_size", "T_0")
_ENDS_OF_STATEMENTS = ("STORE_", "RETURN_", "POP_TOP", "POP_JUMP", "PRINT_EXPR")

_ACCELERATORS: "WeakKeyDictionary[Run, ref[Any]]" = WeakKeyDictionary()
# Each place that has read a length: how many schedulers were prepared then, or -1 if no loader was.
_READS: "WeakKeyDictionary[Run, dict[tuple[CodeType, int], int]]" = WeakKeyDictionary()


def note_preparation(run: Run, accelerator: Any) -> None:
    _ACCELERATORS[run] = ref(accelerator)


def _accelerator_of(run: Run) -> Any:
    return _ACCELERATORS.get(run, lambda: None)()


def note_length(run: Run) -> None:
    if "accelerate" not in sys.modules or run.topology.resolve().replicas == 1:
        return
    frame, libraries = sys._getframe(), ("shardeck.", "torch.", "accelerate.")  # noqa: SLF001
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(libraries):
        frame = frame.f_back
    accelerator = _accelerator_of(run)
    prepared = len(accelerator._schedulers) if accelerator else -1  # noqa: SLF001 (no public list)
    _READS.setdefault(run, {}).setdefault((frame.f_code, frame.f_lasti), prepared)


def check(dealer: Dealer, layout: Layout) -> None:
    """As a pass begins. The loader's length is read last, since it can take a pass over data."""
    run, accelerator = dealer.run, _accelerator_of(dealer.run)
    is_split = accelerator and accelerator.split_batches
    if not (accelerator and (is_split or accelerator.step_scheduler_with_optimizer)):
        return
    kept = sorted(count for place, count in _READS.get(run, {}).items() if _is_kept(*place))
    others = (other for other in _ACCELERATORS if _accelerator_of(other) is accelerator)
    is_for_evaluation = not run.order.shuffled and any(each.order.shuffled for each in others)
    if -1 not in kept or is_for_evaluation:
        return
    # One that was prepared after a later reading is taken to be sized from that.
    before = next((count for count in kept if count >= 0), None)
    accumulation, processes = accelerator.gradient_accumulation_steps, accelerator.num_processes
    # With split_batches, prepare multiplies the length by the number of processes.
    divisor = accumulation * processes if is_split else accumulation
    factor = "" if is_split else " * accelerator.num_processes"
    for prepared in accelerator._schedulers[:before]:  # noqa: SLF001
        for steps in _horizons(prepared.scheduler):
            if _is_whole_epochs(steps, dealer.whole_epoch(layout).steps, divisor):
                raise ValueError(
                    f"a scheduler of {steps} steps seems to be sized from len(loader) before "
                    "prepare, which unlike torch's already counts one process's batches. It would "
                    f"then end {processes} times too soon. Read len(loader) only after prepare, "
                    f"and give the scheduler the run's number of optimizer updates{factor}"
                )


def _is_kept(code: CodeType, offset: int) -> bool:
    """Whether the statement stores its result, unlike one that prints or asserts it."""
    names = (each.opname for each in dis.get_instructions(code) if each.offset > offset)
    end = next((name for name in names if name.startswith(_ENDS_OF_STATEMENTS)), "")
    return end.startswith(("STORE_", "RETURN_"))


def _horizons(scheduler: Any) -> list[int]:
    """The numbers that may say when a scheduler ends."""
    found = [getattr(scheduler, name, None) for name in _HORIZONS]
    for function in getattr(scheduler, "lr_lambdas", ()):
        numbers = [*function.keywords.values()] if isinstance(function, partial) else []
        with suppress(TypeError, ValueError):  # not a function, or one with an unbound name
            names = inspect.getclosurevars(function)
            numbers += [*names.nonlocals.values(), *names.globals.values()]
        found.append(max((each for each in numbers if type(each) is int), default=None))
    for inner in getattr(scheduler, "_schedulers", ()):
        start = getattr(scheduler, "_milestones", [0])[-1]
        found += [steps + extra for steps in _horizons(inner) for extra in (0, start)]
    return [steps for steps in found if type(steps) is int and steps > 0]


def _is_whole_epochs(steps: int, batches: int, accumulation: int) -> bool:
    """However the script rounds an epoch's updates."""
    roundings = (-(-batches // accumulation), batches // accumulation)
    total = round(steps * accumulation / max(batches, 1)) * batches
    is_multiple = any(updates and not steps % updates for updates in roundings)
    return is_multiple or steps in (total // accumulation, -(-total // accumulation))
