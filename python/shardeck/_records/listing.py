"""From one path that a user types to shards, or to a manifest."""

import glob
import math
import os
import re
import shlex
from collections.abc import Sequence
from fnmatch import fnmatchcase
from itertools import product
from typing import NamedTuple

from shardeck._files import Listing, Place, Places, in_order, listings, manifests, sets, urls
from shardeck._formats import mds, names

IF_MEANT = "If you mean it, give Records the shards as a list"
_SUFFIXES = (".tar", ".mds")
_NEARLY = re.compile(r"(.+)\.(?:(tar|mds)(\..+)?|tgz)", re.IGNORECASE)
_UNPACKERS = {
    **dict.fromkeys(("gz", "tgz"), "gunzip {}"),
    **dict.fromkeys(("zst", "zstd"), "zstd -d {} -o {}"),
    **{"br": "brotli -d {}", "bz2": "bunzip2 {}", "xz": "unxz {}", "lz4": "unlz4 {} {}"},
}
_BRACES = re.compile(r"\{([0-9]{1,18}\.\.[0-9]{1,18}|[^{},]*(?:,[^{},]*)+)\}")
_MOST_EXPANDED = 10**7


class Found(NamedTuple):
    listing: Listing
    #: What an index.json says of each shard.
    listed: Sequence[mds.Listed] = ()


def find(places: Places, pattern: str) -> Found:
    place, path = places.of(pattern), os.path.expanduser(pattern)
    if urls.is_url(path) and path.endswith(names.RECORDS):  # It spares a request.
        return Found(Listing(pattern, [path], is_manifest=True))
    if os.path.basename(path) == mds.INDEX and glob.escape(path) == path:
        return _indexed(place, pattern, place.absolute(path))
    is_template = bool(_BRACES.search(path))
    is_folder = not path.endswith(_SUFFIXES) and place.is_folder(path)
    if not (is_folder or (is_template and urls.is_url(path))) and place.is_file(path):
        if _is_packed(path):
            raise _compressed(path)
        is_manifest = not path.endswith(_SUFFIXES) and (
            path.endswith(names.RECORDS) or place.open(path).head.startswith(manifests.MAGIC)
        )
        return Found(Listing(pattern, [place.absolute(path)], is_manifest=is_manifest))
    if is_folder or place.is_folder(path):
        return _folder(place, pattern, os.path.join(place.absolute(path), ""))
    if is_template:
        return Found(Listing(pattern, list(map(place.absolute, _expanded(path)))))
    if glob.escape(path) == path:
        raise urls.not_found(pattern, "no such file or folder")
    matched = listings.matches(place, pattern, ".tar")
    paths = list(map(place.absolute, matched.paths))
    folders = set(map(os.path.dirname, paths))
    neighbours = [entry for folder in folders for entry in place.seen_in(folder)]
    return _chosen(matched._replace(paths=paths, neighbours=neighbours), "this glob matches")


def _expanded(template: str) -> list[str]:
    """As webdataset reads shard-{000..127}.tar and {a,b}.tar."""
    choices: list[Sequence[object]] = []
    widths = []
    for at, piece in enumerate(_BRACES.split(template)):
        low, _, high = piece.partition("..")
        is_range = at % 2 and low.isdigit() and high.isdigit()
        listed = piece.split(",") if at % 2 else [piece]
        choices.append(range(int(low), int(high) + 1) if is_range else listed)
        widths.append(len(low) if is_range and low.startswith("0") else 0)
    if not 0 < (count := math.prod(map(len, choices))) <= _MOST_EXPANDED:
        raise ValueError(f"{template} must name 1 to {_MOST_EXPANDED:,} shards, not {count:,}")
    return ["".join(map(str.zfill, map(str, each), widths)) for each in product(*choices)]


def _folder(place: Place, pattern: str, folder: str) -> Found:
    entries = place.entries(folder)
    has_tars = any(entry.endswith(".tar") for entry in entries)
    if folder + mds.INDEX in entries and not has_tars:
        return _indexed(place, pattern, folder + mds.INDEX)
    if not has_tars and any(entry.endswith(".mds") for entry in entries):
        raise ValueError(
            f"{pattern} has MDS shards but no {mds.INDEX}, as when their writer did not finish, so "
            f"the last may be missing. If all are there, open {glob.escape(folder)}*.mds"
        )
    return _chosen(Listing(pattern, entries, "*", entries), "this folder has")


def _chosen(listing: Listing, source: str) -> Found:
    _check_left_out(listing)
    if shards := in_order(path for path in listing.paths if path.endswith(_SUFFIXES)):
        return Found(listing._replace(paths=shards))
    cause = f"{source} no .tar or .mds file; for subfolders, use a glob such as **/*.tar"
    raise urls.not_found(listing.pattern, cause)


def _check_left_out(listing: Listing) -> None:
    """A checksum or an archive beside its shard is no loss."""
    present, missed = set(listing.neighbours), []
    for path in in_order(each for each in present if not each.endswith(_SUFFIXES)):
        if not (nearly := _NEARLY.fullmatch(path)):
            continue
        meant = f"{nearly[1]}.{(nearly[2] or 'tar').lower()}"
        either = map(os.path.basename, (meant, path))
        is_selected = any(fnmatchcase(name, listing.selector or "*") for name in either)
        if is_selected and (meant not in present or nearly[3] == ".aria2"):
            if _is_packed(path):
                raise _compressed(path)
            missed.append(path)
    if missed:
        raise ValueError(
            f"{listing.pattern} leaves out what may be shards that are unfinished or misnamed: "
            f"{sets.some(missed)}. Finish, rename or remove them. {IF_MEANT}"
        )


def _is_packed(path: str) -> bool:
    return path.rpartition(".")[2] in (*_UNPACKERS, "snappy")


def _compressed(path: str) -> ValueError:
    plain, _, ending = path.rpartition(".")
    how = _UNPACKERS.get(ending, "Mosaic's streaming.base.compression.decompress")
    how = how.format(shlex.quote(path), shlex.quote(plain))
    return ValueError(
        f"{path} is compressed, and a record cannot be read from the middle of such a file: "
        f"unpack each shard, as with {how}"
    )


def _indexed(place: Place, pattern: str, index: str) -> Found:
    listed, folder = mds.listed_in(place, index), index.removesuffix(mds.INDEX)
    paths = [each.path for each in listed]
    if not paths:
        raise ValueError(f"{index} lists no shard")
    if not urls.is_plain_http(index):
        is_merged = any("/" in path[len(folder) :] for path in paths)
        present = set(place.glob(glob.escape(folder) + "**/" * is_merged + "*.mds"))
        for each in (each for each in listed if each.path not in present and each.packed):
            raise _compressed(str(each.packed))
        lacked, unlisted = in_order(set(paths) - present), in_order(present.difference(paths))
        if lacked or unlisted:
            how = f"lists {sets.some(lacked)}, which is missing" if lacked else ""
            raise stale(index, how or f"does not list {sets.some(unlisted)}")
    return Found(Listing(pattern, paths), listed)


def stale(index: str, how: str) -> ValueError:
    return ValueError(
        f"{index} is stale: it {how}. Restore what was written, or to read the shards as they "
        "are, open a glob that ends in *.mds"
    )
