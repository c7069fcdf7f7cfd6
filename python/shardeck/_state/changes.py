"""What may differ between a source's datasets and those that a state or a sampler knows."""

from typing import Any, NoReturn

from shardeck._base import show
from shardeck._state import exclusions
from shardeck._state.descriptions import Description, label
from shardeck._state.stages import SavedRun

_Parts = list[Description]

_OTHER_DATA = "state belongs to other data"
_MORE_FILES = (
    ". Its files, its split or its selection have changed. If it has gained files, read on with "
    "Sequences(corpus, seq_len, after=state), unless it has a plain split. Or add only the new "
    "ones as a new source"
)
_OTHER_SHARDS = (
    ". Its shards, their order, its split or its selection have changed. New shards can join a "
    "run as a new source of a mixture"
)
#: What to do about a field in which a state's corpus differs.
_CURES = {
    "documents": _MORE_FILES,
    "tokens": _MORE_FILES,
    "fingerprint": ". Its tokens or its loss masks differ",
    "selection": ". It selects other documents: select as before, and drop some with exclude",
    "seq_len": ". To read on at another length, use Sequences(corpus, seq_len, after=state)",
    "after": ". A stage must be resumed with the after=state that it began with",
}


def shown(name: str, ours: _Parts, theirs: _Parts) -> _Parts:
    """What a sampler knows of a source once a dataset has shown `theirs`."""
    if _is_among(theirs, ours) and [p.identity for p in ours] != [p.identity for p in theirs]:
        return ours
    if not _is_among(ours, theirs):
        _refuse("the dataset is not the sampler's", name, "in the sampler", ours, theirs)
    return theirs


def continued(run: SavedRun, name: str, own: _Parts, is_remixed: bool) -> _Parts:
    """A source's descriptions, with what they keep of the saved ones."""
    saved = run.data.get(name)
    if saved is None:
        return own
    if len(saved) == len(own):
        pairs: Any = zip(saved, own, strict=True)
        is_own = all(map(Description.is_same, saved, own))
    else:  # A corpus that the state does not list, as one deep in a wrapper, is not checked.
        by_identity = {part.identity: part for part in saved}
        pairs = ((by_identity.get(part.identity), part) for part in own)
        is_own = _is_among(saved, own)
    if not is_own:
        _refuse(_OTHER_DATA, name, "in it", saved, own)
    for part in saved if name in run.dropped else ():
        if reader := run.reader_after(part):
            raise ValueError(
                f"{label(name)} would go on where it was, and so repeat what its rest, "
                f"{reader!r}, has read since: give its Sequences after=state"
            )
    return [
        ours if theirs is None else _kept(run, name, theirs, ours, is_remixed)
        for theirs, ours in pairs
    ]


def _kept(
    run: SavedRun, name: str, saved: Description, own: Description, is_remixed: bool
) -> Description:
    marks = saved.get("marks", own_marks := own.get("marks", {}))
    for field, ours in () if is_remixed else own_marks.items():
        theirs = marks.get(field) if isinstance(marks, dict) else marks
        if theirs != ours:
            raise ValueError(
                f"{_OTHER_DATA}: the {field} of {label(name)} is {show(theirs)} in it, but here it "
                f"is {show(ours)}, which gives other positions and targets. If you mean that, "
                "load with remix=True, before any framework loads the checkpoint"
            )
    kept = Description(own)
    if "excluded" in saved or "excluded" in own:
        records = saved.get("excluded"), own.get("excluded")
        kept["excluded"] = exclusions.continued(label(name), *records, run.samples_before)
    if saved.get("wrapped") and any(run.has_drawn((name, at)) for at in range(len(run.data[name]))):
        kept["wrapped"] = True
    return kept


def _is_among(some: _Parts, others: _Parts) -> bool:
    return {each.identity for each in some} <= {each.identity for each in others}


def _refuse(problem: str, name: str, where: str, theirs: _Parts, ours: _Parts) -> NoReturn:
    what = label(name)
    field, their_value, our_value = "number of corpora", len(theirs), len(ours)
    for at, (their, our) in enumerate(zip(theirs, ours, strict=False)):
        if not their.is_same(our):
            keys = their.bare() | our.bare()
            field = next((k for k in keys if their.get(k, ...) != our.get(k, ...)), "selection")
            their_value, our_value = their.get(field), our.get(field)  # type: ignore[assignment]
            what = f"part {at} of {what}" if len(ours) > 1 else what
            break
    cure = _CURES.get(field, "") if where == "in it" or field == "fingerprint" else ""
    if field in ("rows", "fingerprint") and not any(part.is_corpus for part in ours):
        cure = _OTHER_SHARDS
    if field != "selection" and _is_among(theirs, ours):
        cure = ". Its corpora must keep their order"
    raise ValueError(
        f"{problem}: the {field} of {what} is {show(their_value)} {where}, "
        f"but here it is {show(our_value)}{cure}"
    )
