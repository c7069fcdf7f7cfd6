"""Which host is calling, and what it has wrapped."""

from typing import Any

from shardeck._base import show
from shardeck._implicit import torchdata
from shardeck._implicit.accelerate.plain import PlainPrepare
from shardeck._implicit.accelerate.unprepared import Unprepared
from shardeck._implicit.host import Host, Hosted
from shardeck._implicit.lightning import find as lightning
from shardeck._implicit.lightning.names import PACKAGES as LIGHTNING
from shardeck._implicit.stack import callers
from shardeck._run import Dealer

_NO_HOST = Unprepared()
_PLAIN_PREPARE = PlainPrepare()


def find_host(dealer: Dealer) -> Host:
    """The innermost framework on the call stack."""
    if torchdata.is_restoring_a_sampler():
        return torchdata.SamplerWrapper()
    for frame in callers("accelerate", *LIGHTNING):
        is_accelerate = frame.f_globals["__name__"].startswith("accelerate")
        return (_PLAIN_PREPARE if is_accelerate else lightning.calling()).over(dealer)
    return _NO_HOST


def hosted_in(given: Any) -> Hosted:
    """Our loader, batch sampler or sampler behind a loader of any make."""
    link = getattr(given, "_dataloader", given)  # Fabric's wrapper
    for _ in range(8):
        if isinstance(link, Hosted):
            return link
        inner = getattr(link, "batch_sampler", None)
        link = getattr(link, "sampler", None) if inner is None else inner
    raise TypeError(
        f"source must be a shardeck sampler, batch sampler or loader, got {show(given)}"
    )
