"""torchdata's nodes."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from shardeck._base.checks import warn
from shardeck._hosts.internals import difference, version_of
from shardeck._hosts.stack import NEAR, callers
from shardeck._run.host import Host
from shardeck._run.reader import Reader


class SamplerWrapper(Host):
    @contextmanager
    def loading(self, reader: Reader) -> Iterator[None]:
        """It expects the rest of the saved epoch, even if that is nothing, then sets the next."""
        yield
        reader.set_epoch(reader.cursor.start.epoch)


def is_restoring_a_sampler() -> bool:
    if not any(callers("torchdata.nodes", depth=NEAR)):
        return False
    _check_internals()
    frames = callers("torchdata.nodes.adapters", depth=NEAR)
    return any(frame.f_code.co_name == "reset" for frame in frames)


@cache
def _check_internals() -> None:
    expected = {"nodes.adapters:SamplerWrapper.reset": "load_state_dict set_epoch"}
    if problem := difference("torchdata", expected):
        warn(
            f"{version_of('torchdata')} is not as shardeck expects ({problem}), so a resume "
            "between epochs may repeat one: install torchdata 0.11, or use shardeck.DataLoader"
        )
