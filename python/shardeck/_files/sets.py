"""Whether the files that a folder or a glob gives are one whole set. Each doubt is a refusal."""

from collections.abc import Collection, Hashable, Mapping, Sequence

from shardeck._files import families
from shardeck._files.listings import Listing

_SHOWN = 6


def some(items: Sequence[str], count: int | None = None) -> str:
    more = (len(items) if count is None else count) - len(items[:_SHOWN])
    return ", ".join(items[:_SHOWN]) + (f" and {more:,} more" if more else "")


def check_roles(files: Sequence[str], whole: str) -> None:
    """In a list too, which `sorted(glob(...))` makes unawares."""
    held, others = families.by_role(files)
    if held and others:
        raise ValueError(
            f"{some(held)} may be held out from training, but would be one {whole} with "
            f"{some(others)}: open each on its own. If you mean it, save each as a manifest, and "
            "open a list of those"
        )


def check_links(
    identities: Mapping[str, Hashable], unlisted: Collection[str], items: str, if_meant: str
) -> None:
    """For the files that hold items. Two names that are both in the user's list are meant."""
    first: dict[Hashable, str] = {}
    pairs = []
    for path, identity in identities.items():
        known = first.setdefault(identity, path)
        if known != path and identity and (known in unlisted or path in unlisted):
            pairs.append(f"{path} is {known}")
    if pairs:
        raise ValueError(
            f"links lead to the same file, whose {items} would be read twice a lap: {some(pairs)}. "
            f"Name each file once. {if_meant}"
        )


def check_is_one_family(listing: Listing, files: Sequence[str], if_meant: str) -> None:
    if len(groups := families.families(files)) > 1:
        globs = [families.glob_of(group, files) for group in groups[:_SHOWN]]
        raise ValueError(
            f"{listing.pattern} joins files whose names differ in more than their numbers, and so "
            "may hold a validation set, a mask or a second copy. Open one of "
            f"{some(globs, len(groups))}. {if_meant}"
        )


def check_has_no_gap(listing: Listing, files: list[str], empty: list[str], if_meant: str) -> None:
    if gaps := list(families.gaps(files, listing.neighbours, empty)):
        lacked = some([path for path, _ in gaps], sum(missing for _, missing in gaps))
        raise ValueError(
            f"{listing.pattern} has a gap in its files' numbers: it lacks {lacked}. Restore what "
            f"is missing. {if_meant}"
        )
