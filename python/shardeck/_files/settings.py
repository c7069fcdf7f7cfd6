"""How a corpus reaches its files. None of it changes a token."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from shardeck import _core
from shardeck._base import checks
from shardeck._files import urls
from shardeck._files.places import absolute

_SECRET_NAME = re.compile("key|secret|token|sas|password|service_account", re.IGNORECASE)


@dataclass(frozen=True)
class Settings:
    mmap: bool | None = None
    options: dict[str, str] = field(default_factory=dict, repr=False)
    cache: str | None = None

    @classmethod
    def checked(cls, mmap: Any, storage_options: Any, cache: Any) -> "Settings":
        mmap = None if mmap is None else checks.flag("mmap", mmap)
        return cls(mmap, _options(storage_options), None if cache is None else _folder(cache))

    def for_url(self, url: str) -> "Settings":
        if self.mmap:
            raise ValueError(f"mmap=True cannot map {url}: leave it out")
        return replace(self, mmap=False)

    def without_secrets(self) -> "Settings":
        kept = {name: value for name, value in self.options.items() if not _is_secret(name, value)}
        return replace(self, options=kept)

    def storage(self) -> _core.Storage:
        return _core.Storage(self.mmap, self.options, self.cache)


def _is_secret(name: str, value: str) -> bool:
    """A URL may have a login or a signature in it."""
    return bool(_SECRET_NAME.search(name) or ("://" in value and re.search("[@?]", value)))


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


def _folder(cache: Any) -> str:
    if not isinstance(cache, str | os.PathLike):
        raise TypeError(f"cache must be a folder's path, got {checks.show(cache)}")
    path = os.path.expanduser(urls.checked(os.fsdecode(cache)))
    if not path or urls.looks_like_url(path) or os.path.isfile(path):
        raise ValueError(f"cache must be a local folder, got {path!r}")
    return absolute(path)
