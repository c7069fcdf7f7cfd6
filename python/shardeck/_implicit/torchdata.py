"""torchdata's nodes."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from shardeck._implicit.host import Host
from shardeck._implicit.stack import NEAR, callers
from shardeck._run import Dealer


class SamplerWrapper(Host):
    @contextmanager
    def loading(self, dealer: Dealer) -> Iterator[None]:
        """It expects the rest of the saved epoch, even if that is nothing, then sets the next."""
        yield
        dealer.set_epoch(dealer.cursor.start.epoch)


def is_restoring_a_sampler() -> bool:
    # Looked up by name, so that a renaming is an error, and not a resume that repeats an epoch.
    return any(
        frame.f_code is sys.modules["torchdata.nodes"].SamplerWrapper.reset.__code__
        for frame in callers("torchdata.nodes", depth=NEAR)
    )
