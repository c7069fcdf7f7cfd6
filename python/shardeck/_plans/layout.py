"""The shape of a job, as one rank sees it. `rust/core/src/deal.rs` defines tails and cuts."""

from typing import Literal, NamedTuple, TypeAlias

from shardeck import _core

Tail: TypeAlias = Literal["pad", "fill", "drop", "uneven", "whole"]
Cut: TypeAlias = Literal["runs", "turns", "turns_then_runs"]


class Layout(NamedTuple):
    replicas: int
    rank: int
    batch_size: int = 1
    tail: Tail = "pad"
    cut: Cut = "runs"

    def deal(self, size: int, start: int = 0) -> _core.Deal:
        return _core.Deal(size, start, *self)

    def with_padding_last(self) -> "Layout":
        """For a consumer that drops padding by cutting the end off a gathered step."""
        return self._replace(cut="turns_then_runs") if self.cut == "turns" else self

    def without_padding(self) -> "Layout":
        return self if self.tail in ("drop", "whole") else self._replace(tail="uneven")


def tail_of(*, drop_last: bool, pad: bool, full_batches: bool = False) -> Tail:
    if not pad and (drop_last or full_batches):
        other = "drop_last" if drop_last else "full_batches"
        raise ValueError(f"pad=False gives each sample exactly once, so {other}=True cannot apply")
    if drop_last:
        return "drop"
    return "fill" if full_batches else "pad" if pad else "uneven"
