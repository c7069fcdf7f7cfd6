"""How long an answer may be."""

# Beyond this an answer is no longer a list to read, and may not fit in memory.
_MAX_ROWS = 10**7


def check_listable(count: int, what: str) -> None:
    if count > _MAX_ROWS:
        raise ValueError(f"there are {count:,} {what}")
