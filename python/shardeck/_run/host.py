"""All that a training framework may change about a stream."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar, cast

from shardeck._base.topology import Shard, Topology
from shardeck._plans.base import Plan
from shardeck._plans.layout import Layout
from shardeck._plans.scheduled import Scheduled
from shardeck._run.passes import Pass
from shardeck._run.reader import LoaderReader, Reader

_Self = TypeVar("_Self", bound="Host")


class Host:
    """The default, which changes nothing."""

    def over(self: _Self, reader: Reader) -> _Self:
        """This host, as it must be for a reader's kind of run."""
        scheduled = reader.scheduled
        return self if scheduled is None else cast(_Self, self.for_scheduled_run(scheduled))

    def for_scheduled_run(self, run: Scheduled) -> "Host":
        """A host that counts updates otherwise than epochs returns a subclass that does so."""
        return self

    def shard(self, topology: Topology) -> Shard:
        return topology.resolve()

    def layout(self, reader: Reader) -> Layout:
        return reader.layout(self.shard(reader.stream.topology))

    def length(self, reader: Reader) -> int:
        return reader.whole_epoch(self.layout(reader)).steps

    def loading(self, reader: Reader) -> AbstractContextManager[None]:
        """Entered around a load."""
        return nullcontext()

    # With a sampler or batch sampler

    def set_epoch(self, reader: Reader, epoch: int) -> None:
        """The call may be the host's own count of passes, and not the user's choice."""
        reader.set_epoch(epoch)

    def open(self, reader: Reader) -> tuple[Pass, Iterator[Iterable[Any]]]:
        """Begins a pass, and gives its samples or batches in chunks."""
        pass_ = reader.begin(self.layout(reader))
        return pass_, reader.chunks(pass_)

    def nominal_batch_size(self, reader: Reader) -> int | None:
        """For a host that needs a `batch_size` of a batch sampler that has none."""
        return None

    # With a loader

    def note_inspection(self, reader: LoaderReader) -> None:
        """The loader's sampler is being read, which is how a host starts to take a loader over."""

    def before_pass(self, reader: LoaderReader) -> bool:
        """Puts the loader where the host is, or raises. False means that no pass is due."""
        return True

    def note_pass(self, plan: Plan) -> None:
        """A pass has begun, and nothing has been fetched yet."""

    def untrained_steps(self, reader: LoaderReader) -> int:
        """How many batches that the loop has received a state saved now must leave out."""
        return 0


class Hosted:
    """A sampler, batch sampler or loader: torch's interface to a reader, under some host."""

    _reader: Reader

    def _host(self) -> Host:
        return Host()


# These two are the only ways in, since a public attribute would be permanent.
def reader_of(hosted: Hosted) -> Reader:
    return hosted._reader  # noqa: SLF001


def host_of(hosted: Hosted) -> Host:
    return hosted._host()  # noqa: SLF001


def layout_of(hosted: Hosted) -> Layout:
    return host_of(hosted).layout(reader_of(hosted))
