"""Where files lie: the same few questions, put to a disk or to a bucket."""

import errno
import glob
import os
from abc import ABC, abstractmethod
from fnmatch import fnmatchcase
from pathlib import PurePath

from shardeck import _core
from shardeck._base import FileMissing, ReadRefused
from shardeck._files import urls
from shardeck._files.threads import map_side_by_side


class Place(ABC):
    def __init__(self, storage: _core.Storage) -> None:
        self.storage = storage

    @abstractmethod
    def is_file(self, path: str) -> bool: ...

    @abstractmethod
    def is_folder(self, path: str) -> bool: ...

    def has(self, path: str) -> bool:
        """Whether anything that should be a file has this name, even a broken link."""
        return self.is_file(path)

    @abstractmethod
    def entries(self, folder: str) -> list[str]:
        """The paths of all in a folder that is not hidden."""

    def seen_in(self, folder: str) -> list[str]:
        """Its entries, for a check that a folder which cannot be listed must do without."""
        try:
            return self.entries(folder)
        except OSError:
            return []

    @abstractmethod
    def glob(self, pattern: str) -> list[str]:
        """The files that match."""

    def absolute(self, path: str) -> str:
        return path

    def open(self, path: str, role: str = "token file", ahead: int = 0) -> _core.Opened:
        """It reads the file's head, or `ahead` bytes if that is more."""
        try:
            return self._open(path, "index" in role, ahead)
        except FileMissing as error:
            cause = str(error.strerror).replace("the file", f"the {role}")
            raise FileMissing(errno.ENOENT, cause, path) from None

    def _open(self, path: str, is_index: bool, ahead: int) -> _core.Opened:
        return self.storage.open(path, is_index, ahead)


class Disk(Place):
    def is_file(self, path: str) -> bool:
        return os.path.isfile(path)

    def is_folder(self, path: str) -> bool:
        return os.path.isdir(path)

    def has(self, path: str) -> bool:
        return os.path.lexists(path)

    def entries(self, folder: str) -> list[str]:
        return [os.path.join(folder, name) for name in os.listdir(folder) if name[0] != "."]

    def glob(self, pattern: str) -> list[str]:
        return [path for path in glob.glob(pattern, recursive=True) if not os.path.isdir(path)]

    def absolute(self, path: str) -> str:
        return absolute(path)


def absolute(path: str) -> str:
    """Keeps links, whose names matter, except before `..`: that is the parent of their target."""
    if os.pardir in path and os.pardir in (parts := PurePath(path).parts):
        last = len(parts) - parts[::-1].index(os.pardir)
        path = os.path.join(os.path.realpath(os.path.join(*parts[:last])), *parts[last:])
    return os.path.abspath(path)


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

    def _open(self, path: str, is_index: bool, ahead: int) -> _core.Opened:
        return self._tried.pop(path, None) or super()._open(path, is_index, ahead)

    def _list(self, folder: str) -> tuple[set[str], list[str]]:
        if urls.is_plain_http(folder):
            return set(), []
        if folder not in self._listed:
            files, folders = self.storage.entries(folder)
            self._listed[folder] = set(files), folders
        return self._listed[folder]

    def is_folder(self, path: str) -> bool:
        return any(self._list(_as_folder(path)))

    def entries(self, folder: str) -> list[str]:
        files, _ = self._list(folder := _as_folder(folder))
        return [folder + name for name in files if name[0] != "."]

    def glob(self, pattern: str) -> list[str]:
        scheme, _, bucket, *steps, selector = pattern.split("/")
        folders = [f"{scheme}//{bucket}/"]
        for step in steps + ["**"] * (selector == "**"):
            if step == "**":
                folders = self._with_all_below(folders)
            elif glob.escape(step) != step:
                folders = self._matching(folders, step, of_folders=True)
            elif step:
                folders = [f"{folder}{step}/" for folder in folders]
        return self._matching(folders, selector, of_folders=False)

    def _with_all_below(self, folders: list[str]) -> list[str]:
        found: list[str] = []
        while folders:
            found, folders = found + folders, self._matching(folders, "*", of_folders=True)
        return list(dict.fromkeys(found))

    def _matching(self, folders: list[str], selector: str, *, of_folders: bool) -> list[str]:
        listed = map_side_by_side(self._list, folders, is_remote=True)
        return [
            folder + name + "/" * of_folders
            for folder, (files, inner) in zip(folders, listed, strict=True)
            for name in (inner if of_folders else files)
            if fnmatchcase(name, selector) and (name[0] != "." or selector[0] == ".")
        ]


def _as_folder(path: str) -> str:
    return path.removesuffix("/") + "/"


class Places:
    def __init__(self, storage: _core.Storage) -> None:
        self._disk, self._bucket = Disk(storage), Bucket(storage)

    def of(self, path: str) -> Place:
        return self._bucket if urls.is_url(path) else self._disk
