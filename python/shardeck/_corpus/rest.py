"""What `after=state` reads: the saved source that a corpus continues, and the core's way to it."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NoReturn

from shardeck._base import checks
from shardeck._corpus import overlap
from shardeck._corpus.contents import Contents
from shardeck._corpus.corpus import Corpus, contents_of
from shardeck._state import Key, SavedRun, Stage, Stretch, exclusions, label

_SOURCES_SHOWN = 5


def stages_before(
    corpus: Corpus, state: Any, seed: Any, excluded: exclusions.Documents, isolates: bool
) -> list[Stage]:
    """Those of the saved run's source that read a corpus, or that corpus's start."""
    contents, seed = contents_of(corpus), checks.seed(seed)
    # Each of a stage's sources is given the same state, which is read once.
    is_flat = isinstance(state, Mapping) and all(type(v) in (int, str) for v in state.values())
    run = _saved_run(tuple(state.items())) if is_flat else SavedRun(state)
    key = _latest(contents, run, seed)
    name, saved, stages = key[0], run[key], run.stages(key)
    if reader := run.reader_after(saved):
        raise ValueError(
            f"after is the state of a run whose {label(reader)} has read on from {label(name)} "
            f"with more documents than there are in {contents}, or with others: open all the "
            "files that the latest stage had"
        )
    if (old := saved.number("documents" if contents.indexed else "tokens")) < contents.units:
        _check_are_new(contents, old, run, key)
    if "excluded" in saved:
        exclusions.continued(label(name), saved["excluded"], exclusions.record_of(excluded), None)
    # A stage is loaded with `remix`, which would let a lost marker pass.
    is_unmarked = isolates and not contents.indexed and (contents.eos, contents.bos) == (None, None)
    marks: Any = saved.get("marks")
    for marker in ("eos", "bos") if is_unmarked and isinstance(marks, dict) else ():
        if marks.get(marker) is not None:
            raise ValueError(
                f"in this state {label(name)} had {marker}={checks.show(marks[marker])}, without "
                f"which the documents of {contents} run together: open the corpus with it. If you "
                "mean that, pass isolate_documents=False"
            )
    return stages


def _latest(contents: Contents, run: SavedRun, seed: Any) -> Key:
    """The one that had most of the corpus. Among equals, a current one, and then the same seed."""
    first = overlap.first_document(contents) if contents.core.tokens else ""
    likely = (*run.by_fingerprint.get(contents.fingerprint, ()), *run.by_first.get(first, ()))
    # Files may have been converted, and an earlier release's state tells none.
    for keys in (dict.fromkeys(likely), run.keys()):
        if found := [key for key in keys if overlap.starts_with(contents, run[key])]:
            break
    else:
        _refuse_unknown(contents, run)
    earlier = {key for each in found for key in run.before(run[each])}

    def rank(key: Key) -> tuple[int, bool, bool]:
        return run[key].counts()[1], key[0] not in run.dropped, run[key].get("seed") == seed

    best, *others = sorted((key for key in found if key not in earlier), key=rank, reverse=True)
    if others and rank(others[0]) == rank(best):
        _refuse_twice(contents, best[0], others[0][0])
    return best


@lru_cache(maxsize=1)
def _saved_run(items: tuple[tuple[str, Any], ...]) -> SavedRun:
    return SavedRun(dict(items))


def _check_are_new(contents: Contents, old: int, run: SavedRun, own: Key) -> None:
    """For what a corpus has beyond its first so many documents, which the run has had."""
    added = {each.file: each for each in overlap.marked(contents, overlap.beyond(contents, old))}

    def is_added(stretch: Stretch) -> bool:
        found = added.get(stretch.file)
        return found is not None and max(found.start, stretch.start) < min(found.stop, stretch.stop)

    # An earlier release's state tells no files, but the program will split as it did then.
    is_split = "files" not in run[own] and overlap.is_first_of_a_plain_split(contents)
    if is_split or any(map(is_added, run[own].stretches("next"))):
        raise ValueError(
            f"in the saved run, a split ended {label(own[0])} before the end of its files, and "
            f"{contents} goes on into what that held out: open and split the old files as before, "
            'and make the new ones a source of their own. split(by="file") can take in new files'
        )
    others = dict.fromkeys(key for file in added for key in run.by_file.get(file, ()))
    earlier = overlap.marked(contents, contents.stretches()) if others else []
    old_files = {each.file for each in earlier} - added.keys()
    for key in others:
        some = run[key].stretches("some")
        # Two selections may divide a file, and another view of the old files is read on purpose.
        is_view = any(each.file in old_files for each in some)
        is_beside = is_view or (contents.selection and "selection" in run[key])
        if not is_beside and any(map(is_added, some)):
            _refuse_twice(contents, own[0], key[0])


def _refuse_twice(contents: Contents, one: str, other: str) -> NoReturn:
    both = f"two parts of {label(one)}" if one == other else f"{label(one)} and {label(other)}"
    raise ValueError(
        f"after is the state of a run that read this corpus in more than one place, as {both}, so "
        "its rest would repeat what the other has read: open just one source's files, and pass "
        f"that source's seed. The corpus is {contents}"
    )


def _refuse_unknown(contents: Contents, run: SavedRun) -> NoReturn:
    parts = {key[0]: run[key] for key in run.keys()}  # noqa: SIM118 (no dict)
    counts = {name: part.counts() for name, part in parts.items() if part.is_corpus}
    if not counts:
        raise ValueError(
            "after must be the state of a run that read shardeck.Sequences, through "
            "shardeck.DataLoader or a sampler that was built on them, but it knows no corpus. To "
            "read this one from its start, leave after out"
        )
    for name in (name for name, own in counts.items() if overlap.part_at(contents, 0, *own)):
        raise ValueError(
            f"after is the state of a run in which {label(name)} had as many documents and tokens "
            f"as the start of {contents}, but other tokens or loss masks: restore the old files, "
            "and select and split as before"
        )
    sizes = "{:,} documents and {:,} tokens".format
    known = [f"{label(name)} had {sizes(*own)}" for name, own in counts.items()]
    raise ValueError(
        f"after is the state of a run that did not read this corpus, nor its start. The corpus is "
        f"{contents}, with {sizes(contents.core.documents, contents.core.tokens)}. In that run, "
        f"{'; '.join(known[:_SOURCES_SHOWN] + ['and so on'] * (len(known) > _SOURCES_SHOWN))}. The "
        "old files must be unchanged, be split and selected by the same rule, and come first. In a "
        "folder, part_10 comes before part_2"
    )
