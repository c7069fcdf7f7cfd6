"""What samplers and batch samplers share."""

from typing import Any

from shardeck._base import refuse_if_ignored, show
from shardeck._implicit import Host, Hosted, find_host, layout_of, note_type_check
from shardeck._torch.other_ranks import saves_nothing


class AnySampler(Hosted):
    """A sampler or a batch sampler."""

    #: Plain attributes, as torch's are, whose new values go through `_apply`.
    _settings: tuple[str, ...] = ()

    def _class(self) -> type:
        note_type_check(self)
        return type(self)

    # `isinstance` reads this.
    __class__ = property(_class, vars(object)["__class__"].__set__)

    def __setattr__(self, name: str, value: Any) -> None:
        if "_dealer" in vars(self) and name not in self._settings:
            refuse_if_ignored(self, name, value)
        elif "_dealer" in vars(self):
            if name != "dataset" and value != getattr(self, name):
                self._refuse_in_mid_pass(name, value)
            self._apply(name, value)
        super().__setattr__(name, value)

    def _refuse_in_mid_pass(self, name: str, value: Any) -> None:
        if any(pass_.is_under_way for pass_ in self._dealer.recent):
            raise RuntimeError(
                f"cannot set {name} to {show(value)} while a pass is under way, since its batches "
                "are planned: leave the loop and drop its iterator first, or use a "
                "ScheduledBatchSampler for a batch size that changes"
            )

    def _apply(self, name: str, value: Any) -> None: ...

    def _host(self) -> Host:
        return find_host(self._dealer)

    def __len__(self) -> int:
        """A whole epoch, also after a load."""
        return self._host().length(self._dealer)

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch, and so the order, of the next pass."""
        self._host().set_epoch(self._dealer, self._dealer.run.order.check_epoch(epoch))

    @property
    def remaining(self) -> int:
        """How many items the next pass yields: fewer than `len()` after a load."""
        return self._dealer.upcoming(layout_of(self)).steps

    def state_dict(self, *, consumed_samples: int | None = None) -> dict[str, Any]:
        """The epoch and global position, to be loaded under any number of ranks.

        It leaves out what the workers of torch's loader have only prefetched. Under anything else
        that reads ahead, pass `consumed_samples`: how many this rank has used in the current pass.
        """
        if saves_nothing(self):
            return {}
        return self._dealer.state_at(self._dealer.position(consumed_samples))

    def load_state_dict(self, state_dict: dict[str, Any], *, remix: bool = False) -> None:
        """Continues a saved pass: in the running loop, or else in the next one.

        State of another order is refused. With `remix=True`, a mixture may have other weights and
        sources than were saved.
        """
        with self._host().loading(self._dealer):
            self._dealer.load(state_dict, remix)


def refuse_own_iteration(sampler: AnySampler, base: type[AnySampler]) -> None:
    if type(sampler).__iter__ is not base.__iter__:  # type: ignore[attr-defined]
        raise TypeError(
            f"{type(sampler).__name__} overrides __iter__, which would be ignored here, since "
            "batches are computed from positions: use torch's DataLoader"
        )
