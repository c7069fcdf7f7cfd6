"""Where files lie, and how they are reached: the same few questions, put to a disk or a bucket."""

import errno
import glob
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import PurePath
from typing import Any

from shardeck import _core
from shardeck._base import FileMissing, ReadRefused, checks
from shardeck._files import urls
from shardeck._files.threads import side_by_side

_SECRET_NAME = re.compile("key|secret|token|sas|password|service_account", re.IGNORECASE)


@dataclass(frozen=True)
class Settings:
    """None of them changes a byte that is read."""

    mmap: bool | None = None
    options: dict[str, str] = field(default_factory=dict, repr=False)
    cache: str | None = None

    @classmethod
    def checked(cls, mmap: Any, storage_options: Any, cache: Any) -> "Settings":
        mmap = None if mmap is None else checks.flag("mmap", mmap)
        options = _options(storage_options)
        if cache is None:
            return cls(mmap, options)
        path = urls.typed("cache", cache, "a folder's path")
        if not path or urls.looks_like_url(path) or os.path.isfile(path):
            raise ValueError(f"cache must be a local folder, got {path!r}")
        return cls(mmap, options, absolute(path))

    def for_url(self, url: str) -> "Settings":
        if self.mmap:
            raise ValueError(f"mmap=True cannot map {url}: leave it out")
        return replace(self, mmap=False)

    def without_secrets(self) -> "Settings":
        kept = {
            name: value
            for name, value in self.options.items()
            # A URL may have a login or a signature in it.
            if not (_SECRET_NAME.search(name) or ("://" in value and re.search("[@?]", value)))
        }
        return replace(self, options=kept)

    def storage(self) -> _core.Storage:
        return _core.Storage(self.mmap, self.options, self.cache)


def _options(given: Any) -> dict[str, str]:
    """Its errors show types and not values, which may be secrets."""
    if not isinstance(given, Mapping | None):
        raise TypeError(f"storage_options must be a dict, got a {type(given).__name__}")
    options = {}
    for name, value in (given or {}).items():
        if not (isinstance(name, str) and isinstance(value, str | int | float | os.PathLike)):
            raise TypeError(
                f"storage_options[{checks.show(name)}] must be a string, a number or a bool under "
                f"a name, got a {type(value).__name__}. The options are not nested as s3fs's are: "
                "pass endpoint, region, access_key_id and secret_access_key"
            )
        options[name] = str(value).lower() if isinstance(value, bool) else str(value)
        if name.endswith("timeout") and not isinstance(value, str):
            options[name] += "s"  # The client wants a unit.
    return options


def absolute(path: str) -> str:
    """Keeps links, whose names matter, except before `..`: that is the parent of their target."""
    if urls.is_url(path):
        return path
    if os.pardir in path and os.pardir in (parts := PurePath(path).parts):
        last = len(parts) - parts[::-1].index(os.pardir)
        path = os.path.join(os.path.realpath(os.path.join(*parts[:last])), *parts[last:])
    return os.path.abspath(path)


class Place:
    """A disk or a mount."""

    absolute = staticmethod(absolute)

    def __init__(self, storage: _core.Storage) -> None:
        self.storage = storage

    def is_file(self, path: str) -> bool:
        return os.path.isfile(path)

    def is_folder(self, path: str) -> bool:
        return os.path.isdir(path)

    def has(self, path: str) -> bool:
        """Whether anything that should be a file has this name, even a broken link."""
        return os.path.lexists(path)

    def entries(self, folder: str) -> list[str]:
        """The paths of all in a folder that is not hidden."""
        return [os.path.join(folder, name) for name in os.listdir(folder) if name[0] != "."]

    def seen_in(self, folder: str) -> list[str]:
        """Its entries, for a check that a folder which cannot be listed must do without."""
        try:
            return self.entries(folder)
        except OSError:
            return []

    def glob(self, pattern: str) -> list[str]:
        return [path for path in glob.glob(pattern, recursive=True) if not os.path.isdir(path)]

    def open(self, path: str, role: str = "file", ahead: int = 0) -> _core.Opened:
        """It reads the file's head, or `ahead` bytes if that is more."""
        try:
            return self.storage.open(path, "index" in role, ahead)
        except FileMissing as error:
            cause = str(error.strerror).replace("the file", f"the {role}")
            raise FileMissing(errno.ENOENT, cause, path) from None


class Bucket(Place):
    """It lasts for one opening, and asks nothing twice."""

    def __init__(self, storage: _core.Storage) -> None:
        super().__init__(storage)
        # The names of each listed folder's files, and of its folders.
        self._listed: dict[str, tuple[set[str], list[str]]] = {}
        # Files that were opened to see whether they exist.
        self._tried: dict[str, _core.Opened | None] = {}

    def is_file(self, path: str) -> bool:
        folder, _, name = path.rpartition("/")
        if (listed := self._listed.get(f"{folder}/")) is not None or not name:
            return listed is not None and name in listed[0]
        if path not in self._tried:
            try:
                self._tried[path] = self.storage.open(path, path.endswith((".idx", ".index")), 0)
            except FileMissing:
                self._tried[path] = None
            except ReadRefused as error:
                # Taking it for missing could drop an index or a loss mask.
                cause = (
                    f"{error.strerror}. A store that may not be listed also says so of a file that "
                    "does not exist: then open a manifest"
                )
                raise ReadRefused(error.errno, cause, path) from None
        return self._tried.get(path, True) is not None

    has = is_file  # A bucket has no links.

    def open(self, path: str, role: str = "file", ahead: int = 0) -> _core.Opened:
        return self._tried.pop(path, None) or super().open(path, role, ahead)

    def _list(self, folder: str) -> tuple[set[str], list[str]]:
        if urls.is_plain_http(folder):
            return set(), []
        if folder not in self._listed:
            files, folders = self.storage.entries(folder)
            self._listed[folder] = set(files), folders
        return self._listed[folder]

    def is_folder(self, path: str) -> bool:
        return any(self._list(path.removesuffix("/") + "/"))

    def entries(self, folder: str) -> list[str]:
        folder = folder.removesuffix("/") + "/"
        return [folder + name for name in self._list(folder)[0] if name[0] != "."]

    def glob(self, pattern: str) -> list[str]:
        scheme, _, bucket, *steps, selector = pattern.split("/")
        folders = [f"{scheme}//{bucket}/"]
        for step in steps + ["**"] * (selector == "**"):
            if step == "**":
                level = folders
                while level := self._matching(level, "*", of_folders=True):
                    folders = list(dict.fromkeys(folders + level))
            elif glob.escape(step) != step:
                folders = self._matching(folders, step, of_folders=True)
            elif step:
                folders = [f"{folder}{step}/" for folder in folders]
        return self._matching(folders, selector, of_folders=False)

    def _matching(self, folders: list[str], selector: str, *, of_folders: bool) -> list[str]:
        listed = side_by_side(self._list, folders, folders)
        return [
            folder + name + "/" * of_folders
            for folder, (files, inner) in zip(folders, listed, strict=True)
            for name in (inner if of_folders else files)
            if fnmatchcase(name, selector) and (name[0] != "." or selector[0] == ".")
        ]


class Places:
    def __init__(self, storage: _core.Storage) -> None:
        self._disk, self._bucket = Place(storage), Bucket(storage)

    def of(self, path: str) -> Place:
        return self._bucket if urls.is_url(path) else self._disk
