"""How a dataset's files are reached: `mmap`, `storage_options` and `cache`."""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

from shardeck import _core
from shardeck._base import checks
from shardeck._files import urls

_AWS_LOGIN = os.path.join(os.path.dirname(__file__), "aws_login.py")
_SUPPLIED: ContextVar["Settings | None"] = ContextVar("supplied", default=None)
_SECRET_NAME = re.compile(
    "(key|secret|token|sas|password|service_account)(?!.*_(file|path)$)", re.IGNORECASE
)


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
        return cls(mmap, options, urls.absolute(path))

    def for_paths(self, paths: Iterable[str]) -> "Settings":
        if (url := next(filter(urls.is_url, paths), None)) is None:
            return self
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

    def unpickled(self) -> "Settings":
        supplied = _SUPPLIED.get()
        return replace(self, options=self.options | supplied.options) if supplied else self

    @contextmanager
    def supplying_options(self) -> Iterator[None]:
        """Meanwhile a pickle from another process, which has no secrets, gets these options."""
        outer = _SUPPLIED.set(self)
        try:
            yield
        finally:
            _SUPPLIED.reset(outer)

    def storage(self) -> _core.Storage:
        login = [sys.executable or "", _AWS_LOGIN, os.pathsep.join(map(str, sys.path))]
        return _core.Storage(self.mmap, self.options, self.cache, login)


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
