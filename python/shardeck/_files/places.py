"""Where files lie, and how they are reached: the same few questions, put to a disk or a bucket."""

import errno
import glob
import os
import re
import stat
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import TypeAlias, TypeVar

from shardeck import _core
from shardeck._base import FileMissing, ReadRefused
from shardeck._files import urls
from shardeck._files.threads import side_by_side

_Found = TypeVar("_Found")
#: Those of a folder's files, and those of its folders.
_Names: TypeAlias = tuple[set[str], list[str]]
# What says that a path leads to nothing that can be seen.
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.EACCES, errno.EPERM, errno.ELOOP, errno.ENAMETOOLONG)


class Place:
    """A disk or a mount.

    `os.path` and `glob` take any error for a missing file, and so an outage would drop a shard.
    """

    absolute = staticmethod(urls.absolute)

    def __init__(self, storage: _core.Storage) -> None:
        self.storage = storage

    def _found(self, look: Callable[[str], _Found], path: str) -> _Found | None:
        def unless_absent(path: str) -> _Found | None:
            try:
                return None if "\0" in path else look(path)
            except OSError as error:
                if error.errno in _ABSENT:
                    return None
                raise

        try:
            return unless_absent(path)
        except OSError:
            return self.storage.retrying(unless_absent, path)

    def is_file(self, path: str) -> bool:
        return (status := self._found(os.stat, path)) is not None and stat.S_ISREG(status.st_mode)

    def is_folder(self, path: str) -> bool:
        return (status := self._found(os.stat, path)) is not None and stat.S_ISDIR(status.st_mode)

    def has(self, path: str) -> bool:
        """Whether anything that should be a file has this name, even a broken link."""
        return self._found(os.lstat, path) is not None

    def entries(self, folder: str) -> list[str]:
        """The paths of all in a folder that is not hidden."""
        names = self.storage.retrying(os.listdir, folder)
        return [os.path.join(folder, name) for name in names if name[0] != "."]

    def seen_in(self, folder: str) -> list[str]:
        """Its entries, for a check that a folder which cannot be listed must do without."""
        try:
            return self.entries(folder)
        except (FileMissing, ReadRefused):
            return []

    def _list(self, folder: str) -> _Names:
        def names_in(path: str) -> _Names:
            with os.scandir(path) as found:
                entries = list(found)
            folders = [
                entry.name
                for entry in entries
                if (self.is_folder(entry.path) if entry.is_symlink() else entry.is_dir())
            ]
            return {entry.name for entry in entries}.difference(folders), folders

        return self._found(names_in, folder or os.curdir) or (set(), [])

    def glob(self, pattern: str) -> list[str]:
        """The files that match."""
        *steps, selector = pattern.replace(os.sep, "/").split("/")
        folders = self._folders("/" * pattern.startswith("/"), steps, selector)
        if glob.escape(selector) != selector:
            return self._matching(folders, selector, of_folders=False)
        paths = (folder + selector for folder in folders)
        return [path for path in paths if self.has(path) and not self.is_folder(path)]

    def _folders(self, root: str, steps: list[str], selector: str) -> list[str]:
        folders = [root]
        for step in steps + ["**"] * (selector == "**"):
            if step == "**":
                level = folders
                while level := self._matching(level, "*", of_folders=True):
                    folders = list(dict.fromkeys(folders + level))
            elif glob.escape(step) != step:
                folders = self._matching(folders, step, of_folders=True)
            elif step:
                folders = [f"{folder}{step}/" for folder in folders]
        return folders

    def _matching(self, folders: list[str], selector: str, *, of_folders: bool) -> list[str]:
        listed = side_by_side(self._list, folders, folders)
        return [
            folder + name + "/" * of_folders
            for folder, (files, inner) in zip(folders, listed, strict=True)
            for name in (inner if of_folders else files)
            if fnmatchcase(name, selector) and (name[0] != "." or selector[0] == ".")
        ]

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
        self._listed: dict[str, _Names] = {}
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
                if not re.search(r"HTTP 40[13]( AccessDenied)?\)", str(error.strerror)):
                    raise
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

    def _list(self, folder: str) -> _Names:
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
        folders = self._folders(f"{scheme}//{bucket}/", steps, selector)
        return self._matching(folders, selector, of_folders=False)


class Places:
    def __init__(self, storage: _core.Storage) -> None:
        self._disk, self._bucket = Place(storage), Bucket(storage)

    def of(self, path: str) -> Place:
        return self._bucket if urls.is_url(path) else self._disk
