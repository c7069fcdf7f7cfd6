"""The corpora that `--corpora` may mean: every likely way to open what lies under a folder."""

import glob
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

from shardeck._corpus import Contents, open_files
from shardeck._files import Places, Settings, families, urls
from shardeck._formats import names


def corpora_under(folder: str, format: str | None, dtypes: Iterable[Any]) -> Iterator[Contents]:
    """Manifests come first, since they open at once, and single files come last."""
    paths = _files_under(folder)
    wanted = names.wanted_suffixes(format)
    others = names.without_caches(names.without_manifests(paths))
    files = [path for path in others if format == "flat" or path.endswith(tuple(wanted))]
    manifests = [[path] for path in paths if path.endswith(names.MANIFEST)]
    for group in dict.fromkeys(map(tuple, chain(manifests, _groups(files), zip(files)))):
        for dtype in dict.fromkeys([None, *dtypes]):
            # Most groups are no corpus, and a folder may hold anything.
            with suppress(ValueError, FileNotFoundError):
                yield open_files(group, format, dtype, None, None, Settings(), has_doubts=False)
                break


def _files_under(given: str) -> list[str]:
    folder = os.path.expanduser(urls.checked(given))
    settings = Settings().for_url(folder) if urls.is_url(folder) else Settings()
    place = Places(settings.storage()).of(folder)
    if not place.is_folder(folder):
        raise ValueError(f"--corpora {given} is not a folder. For one corpus, use --corpus")
    folder = place.absolute(folder).removesuffix("/")
    return names.in_order(place.glob(f"{glob.escape(folder)}/**"))


def _groups(files: list[str]) -> Iterator[list[str]]:
    """The files under each folder, from the deepest up: all together, and by their names."""
    below: dict[str, list[str]] = {}
    top = os.path.dirname(os.path.commonprefix(files))  # noqa: RUF071 (URLs too)
    for file in files:
        folder = file
        while len(folder := os.path.dirname(folder)) > len(top):
            below.setdefault(folder, []).append(file)
    for group in (*(below[folder] for folder in sorted(below, key=len, reverse=True)), files):
        yield from filter(None, (group, *families.families(group)))
