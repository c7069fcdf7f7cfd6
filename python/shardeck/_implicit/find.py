"""Which host is calling, and what it has wrapped."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from shardeck._base import show
from shardeck._implicit.accelerate.lookups import links_of
from shardeck._implicit.accelerate.plain import Plain
from shardeck._implicit.host import Host, Hosted
from shardeck._implicit.lightning.fitting import Fitting
from shardeck._implicit.lightning.host import FABRICS, TRAINERS, Lightning, check_names
from shardeck._implicit.stack import NEAR, callers
from shardeck._run import Dealer


class _TorchdataNode(Host):
    @contextmanager
    def loading(self, dealer: Dealer) -> Iterator[None]:
        """It expects the rest of the saved epoch, even if that is nothing, then sets the next."""
        yield
        dealer.set_epoch(dealer.cursor.start.epoch)


def find_host(dealer: Dealer) -> Host:
    """The innermost framework on the call stack."""
    for frame in callers("torchdata.nodes", depth=NEAR):
        # Looked up by name, so that a renaming is an error, and not a resume that repeats an epoch.
        if frame.f_code is sys.modules["torchdata.nodes"].SamplerWrapper.reset.__code__:
            return _TorchdataNode()
    innermost = next(callers("accelerate", "lightning", *TRAINERS, *FABRICS), None)
    if innermost is None or innermost.f_globals["__name__"].startswith("accelerate"):
        return Plain()
    for package in (*TRAINERS, *FABRICS):
        if any(callers(package)):
            check_names(package)
            return Fitting() if package in TRAINERS else Lightning()
    return Lightning()


def hosted_in(given: Any) -> Hosted:
    """Our loader, batch sampler or sampler behind a loader of any make."""
    for link in links_of(getattr(given, "_dataloader", given)):  # Fabric's wrapper
        if isinstance(link, Hosted):
            return link
    raise TypeError(
        f"source must be a shardeck sampler, batch sampler or loader, got {show(given)}"
    )
