"""From what a user types to the contents of some shards: by opening them, or by a manifest."""

import shlex
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, cast

from shardeck._corpus import Contents, Manifest, joined
from shardeck._files import Places, Settings, listings, sets, side_by_side, urls
from shardeck._formats import Files, Part, mds, names, tar
from shardeck._records import listing

# Every rank scans all of them, each time that it starts.
_MOST_SCANNED_BYTES, _MOST_SCANNED_SHARDS = 4 << 30, 4096


class Shards:
    """Those that some paths name, before any is opened."""

    def __init__(self, given: Any, settings: Settings) -> None:
        self.patterns = listings.patterns("paths", given)
        settings = settings.for_paths(self.patterns)
        self.places = places = Places(settings.storage())
        found = side_by_side(partial(listing.find, places), self.patterns, self.patterns)
        self._listed = {each.path: each for _, listed in found for each in listed}
        self.paths = [path for each, _ in found for path in each.paths]
        names.check_once(self.paths)
        manifests = (each.paths[0] for each, _ in found if each.is_manifest)
        self._saved = {path: Manifest(places, path, holds_records=True) for path in manifests}
        for saved in self._saved.values():
            settings = settings.for_paths(saved.parts.paths)
        self.settings = settings
        self.unopened = [path for path in self.paths if path not in self._saved]
        self.tars = [path for path in self.unopened if not path.endswith(".mds")]
        sets.check_roles(self.unopened, "dataset")
        for each, _ in found:
            if each.ambiguity:
                raise ValueError(each.ambiguity)
            if each.selector is not None:
                sets.check_is_one_family(each, each.paths, listing.IF_MEANT)
                sets.check_has_no_gap(each, each.paths, [], listing.IF_MEANT)
        named = (each.paths for each, index in found if each.selector is None and not index)
        meant = {paths[0] for paths in named if len(paths) == 1}
        local = [path for path in self.unopened if not urls.is_url(path)]
        if unlisted := set(local) - meant:
            identities = dict(zip(local, side_by_side(self._identity, local, ()), strict=True))
            sets.check_links(identities, unlisted, "records", listing.IF_MEANT)

    def _identity(self, path: str) -> Hashable:
        file = self.places.of(path).open(path, "shard")
        # An empty shard of either kind starts with zeros, and has nothing to repeat.
        return (file.identity, file.size) if file.identity and any(file.head[:4]) else None

    def _open_mds(self, path: str) -> Part:
        part = mds.read(self.places.of(path), path, then := self._listed.get(path))
        now = part.documents, part.size
        if then and (then.records, then.size) != now:
            raise listing.stale(
                f"the {mds.INDEX} of {path}",
                f"counts {then.records:,} records and {then.size:,} bytes, where that shard has "
                f"{now[0]:,} and {now[1]:,}",
            )
        return part

    def contents(self, part_of_tar: Callable[[str], Part]) -> Contents:
        def open_one(path: str) -> Part:
            return self._open_mds(path) if path.endswith(".mds") else part_of_tar(path)

        opened = iter(side_by_side(open_one, self.unopened, self.patterns))
        if len(self.paths) == len(self._saved) == 1:
            contents = self._saved[self.paths[0]].open(self.settings)
        else:
            contents = joined(
                [self._saved.get(p) or next(opened) for p in self.paths], self.settings
            )
        if len(kinds := {part.format: part.path for part in contents.parts.kinds}) > 1:
            raise ValueError(
                f"{kinds['tar']} is a tar shard, but {kinds['mds']} is MDS: open each kind as its "
                "own Records, and join them with a MixtureSampler or a ConcatDataset"
            )
        cast(Files, contents.opening).share_versions()
        return contents


def open_shards(given: Any, settings: Settings) -> Contents:
    shards = Shards(given, settings)
    _check_can_be_scanned(shards)
    return shards.contents(
        lambda path: tar.scan(path, shards.places.of(path).open(path, "shard")).part
    )


def _check_can_be_scanned(shards: Shards) -> None:
    def size_of(path: str) -> int:
        return shards.places.of(path).open(path, "shard").size

    if any(map(urls.is_url, shards.tars)):
        cause = "to scan them would download them all"
    elif len(shards.tars) > _MOST_SCANNED_SHARDS:
        cause = f"{len(shards.tars):,} shards are too many to scan at each start"
    elif (size := sum(side_by_side(size_of, shards.tars, ()))) > _MOST_SCANNED_BYTES:
        cause = f"{size / 2**30:,.1f} GiB is too much to scan at each start"
    else:
        return
    named = shlex.join(shards.patterns) if len(shards.patterns) < 4 else "SHARD..."
    raise ValueError(
        f"{shards.tars[0]} is a tar shard, which does not say where its records are, and {cause}. "
        f'Run `shardeck index {named} --save data.records` once, and open "data.records"'
    )
