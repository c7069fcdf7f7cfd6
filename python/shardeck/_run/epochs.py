"""Which epoch follows a pass, and whose `set_epoch` counts."""

from typing import NamedTuple


class EpochRequest(NamedTuple):
    epoch: int
    #: Whether it was made of a loader, and not of the sampler inside it.
    on_loader: bool


class SamplerEpochs:
    """A sampler's: a finished pass is followed by the next epoch."""

    def next_epoch(self, epoch: int, *, finished: bool) -> int:
        """The epoch after a pass over `epoch`, when nobody asks for one."""
        return epoch + finished

    def ignores(self, request: EpochRequest, *, is_behind_load: bool, is_behind_next: bool) -> bool:
        return False

    def note_request(self, *, was_ignored: bool) -> None:
        """A pass has begun after a request."""

    def note_start(self) -> None:
        """A pass has begun, or the start of the next was chosen."""

    def note_load(self) -> None: ...


class LoaderEpochs(SamplerEpochs):
    """A loader's. It ignores a wrapper that sets its sampler's epoch from 0 after a resume."""

    _wrapper_lags = False

    def ignores(self, request: EpochRequest, *, is_behind_load: bool, is_behind_next: bool) -> bool:
        return not request.on_loader and (is_behind_load or (self._wrapper_lags and is_behind_next))

    def note_request(self, *, was_ignored: bool) -> None:
        self._wrapper_lags = was_ignored

    def note_load(self) -> None:
        self._wrapper_lags = False


class HostEpochs(SamplerEpochs):
    """Follows a host's own count of passes. That starts at 0 after a resume, so it is a minimum."""

    def __init__(self, owner: int, count: int) -> None:
        #: The `id` of the object that counts, and its count: now, and at the latest pass.
        self.counter = (owner, count)
        self._used: tuple[int, int] | None = None

    def next_epoch(self, epoch: int, *, finished: bool) -> int:
        if self.counter == self._used:  # It does not count a pass that is left at its last batch.
            return epoch + finished
        (owner, count), (last_owner, last_count) = self.counter, self._used or (0, 0)
        # A jump is the user's set_epoch on a wrapper that did not pass it on.
        jumped = owner == last_owner and count not in (last_count, last_count + 1)
        return count if jumped else max(epoch + finished, count)

    def note_start(self) -> None:
        self._used = self.counter
