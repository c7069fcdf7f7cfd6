"""All that a training framework may change about a run."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

from shardeck._base import Shard
from shardeck._implicit.stack import call_site
from shardeck._plans import Layout, Plan, ScheduledPlan
from shardeck._run import Dealer, LoaderDealer, Pass, Topology


class Host:
    """The default, which changes nothing."""

    def shard(self, topology: Topology) -> Shard:
        return topology.resolve()

    def layout(self, dealer: Dealer) -> Layout:
        return dealer.layout(self.shard(dealer.run.topology))

    def length(self, dealer: Dealer) -> int:
        return dealer.whole_epoch(self.layout(dealer)).steps

    def loading(self, dealer: Dealer) -> AbstractContextManager[None]:
        """Entered around a load."""
        return nullcontext()

    # With a sampler or batch sampler

    def set_epoch(self, dealer: Dealer, epoch: int) -> None:
        """The call may be the host's own count of passes, and not the user's choice."""
        dealer.set_epoch(epoch)

    def open(self, dealer: Dealer) -> tuple[Pass, Iterator[Iterable[Any]]]:
        """Begins a pass, and gives its samples or batches in chunks."""
        pass_ = dealer.begin(self.layout(dealer), call_site())
        return pass_, dealer.chunks(pass_)

    def nominal_batch_size(self, dealer: Dealer) -> int | None:
        """For a host that needs a `batch_size` of a batch sampler that has none."""
        return None

    # With a loader

    def note_inspection(self, dealer: LoaderDealer) -> None:
        """The loader's sampler is being read, which is how a host starts to take a loader over."""

    def before_pass(self, dealer: LoaderDealer) -> bool:
        """Puts the loader where the host is, or raises. False means that no pass is due."""
        return True

    def note_pass(self, plan: Plan) -> None:
        """A pass has begun, and nothing has been fetched yet."""

    def untrained_steps(self, dealer: LoaderDealer) -> int:
        """How many batches that the loop has received a state saved now must leave out."""
        return 0


class Hosted:
    """A sampler, batch sampler or loader: torch's interface to a dealer, under some host."""

    _dealer: Dealer
    _host: Callable[..., Host]


# These two are the only ways in, since a public attribute would be permanent.
def dealer_of(hosted: Hosted) -> Dealer:
    return hosted._dealer  # noqa: SLF001


def host_of(hosted: Hosted) -> Host:
    return hosted._host()  # noqa: SLF001


def layout_of(hosted: Hosted) -> Layout:
    return host_of(hosted).layout(dealer_of(hosted))


def check_accumulation(plan: Plan, steps: int, but: str) -> None:
    """Raises unless each update of a scheduled run has as many batches as the host accumulates."""
    for update in cast(ScheduledPlan, plan).changes_of_accumulation():
        if update.accumulation != steps:
            raise ValueError(
                f"the ScheduledBatchSampler has {update.accumulation} batches a rank in update "
                f"{update.number}, but {but}"
            )
