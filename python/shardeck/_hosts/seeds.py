"""A warning for a habit from torch's loader."""

from shardeck._base.checks import warn
from shardeck._run.reader import Reader


def check_seed(reader: Reader, setting: str, seed: object) -> None:
    """A host's seed would choose the order of torch's loader."""
    order = reader.stream.order
    if order.shuffled and not (order.is_seeded or order.seed) and str(seed) not in ("None", "0"):
        warn(
            f"{setting} does not change the order of the data, which stays that of seed 0: pass "
            f"seed={seed} to the loader, or to its sampler if it has one. seed=0 keeps this order"
        )
