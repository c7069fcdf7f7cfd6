"""The excluded documents that saved state holds, each with the position at which it was added."""

import base64
import zlib
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardeck._base import checks, digest, show

Documents: TypeAlias = NDArray[np.uint64]
Record: TypeAlias = dict[str, Any]

#: So many fit a state, wherever they lie.
MOST = 2**25


def record_of(documents: Documents) -> Record | None:
    """For ascending documents that are excluded from a run's start."""
    if not len(documents):
        return None
    added = [[0, _packed(documents)]]
    return {"count": len(documents), "digest": digest(documents), "added": added}


def _packed(documents: Documents) -> str:
    # Byte by byte, since the gaps' high bytes are nearly all 0.
    gaps = np.diff(documents, prepend=np.uint64(0)).astype("<u8")
    return base64.b64encode(zlib.compress(gaps.view(np.uint8).reshape(-1, 8).T.tobytes())).decode()


def count_in(record: Any) -> int:
    count = record.get("count") if isinstance(record, dict) else record
    return checks.integer("the count of a state's exclusions", count, 1, MOST)


def additions(record: Any) -> list[tuple[int | None, Documents]] | None:
    """A position is None if it is not known. An earlier release's record has only a count."""
    left, found = count_in(record), []
    if not isinstance(record, dict) or "added" not in record:
        return None
    try:
        for position, text in record["added"]:
            planes = zlib.decompressobj().decompress(base64.b64decode(text), 8 * left + 1)
            gaps = np.frombuffer(planes, np.uint8).reshape(8, -1).T.copy().view("<u8").ravel()
            since = None if position is None else checks.integer("a position", position)
            found.append((since, gaps.cumsum(dtype=np.uint64)))
            left -= len(gaps)
        if left:
            raise ValueError("some are missing")
    except (TypeError, ValueError, zlib.error):
        raise ValueError(f"state's order is damaged: excluded is {show(record)}") from None
    return found


def continued(what: str, saved: Any, own: Record | None, position: int | None) -> Record | None:
    """The record for a run that goes on from a saved one. It raises if a document was lost."""
    if saved is None:
        return own and own | {"added": [[position, own["added"][0][1]]]}
    is_same = own is not None and isinstance(saved, dict) and saved.get("digest") == own["digest"]
    earlier = additions(saved)
    now = np.empty(0, np.uint64) if own is None else (additions(own) or [])[0][1]
    if earlier is None:
        if own is None or not (is_same or own["count"] > count_in(saved)):
            raise _lost(f"{count_in(saved):,} documents of {what}, and this one lacks some")
        return own | {"added": [[None, own["added"][0][1]]]}
    before = np.concatenate([documents for _, documents in earlier])
    lost = np.setdiff1d(before, now, assume_unique=True)
    if own is None or len(lost):
        raise _lost(
            f"{len(lost):,} documents of {what} that this one does not, {show(lost[:9].tolist())}"
        )
    new = np.setdiff1d(now, before, assume_unique=True)
    return own | {"added": saved["added"] + [[position, _packed(new)]] * bool(len(new))}


def _lost(which: str) -> ValueError:
    return ValueError(
        f"the state's run excluded {which}: give exclude all that it had, beside any new ones. To "
        "train on some after all, add a selection of them as a new source"
    )
