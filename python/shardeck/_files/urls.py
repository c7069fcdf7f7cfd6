"""Which paths are URLs. Nothing here looks at a store."""

import errno
import os
import re
from pathlib import PurePath
from typing import Any

from shardeck._base import show

_PLAIN = ("http://", "https://")
_SCHEMES = ("s3://", "gs://", "az://", *_PLAIN)
# Two letters or more, unlike a Windows drive. pathlib leaves only one of the slashes.
_ANY = re.compile(r"([A-Za-z][A-Za-z0-9+.:-]+:/)/?")
# A secret key may have a slash in it.
_LOGIN = re.compile(r"[^/]*@|[^/:]*:(?![0-9]+(/|$)).*@")


def is_url(path: str) -> bool:
    """Whether it is one that can be read."""
    return path.startswith(_SCHEMES)


def is_plain_http(path: str) -> bool:
    return path.startswith(_PLAIN)


def looks_like_url(path: str) -> bool:
    return bool(_ANY.match(path))


def checked(path: str) -> str:
    """Refuses a URL with a secret in it, which errors, reprs and manifests would show."""
    if not (scheme := _ANY.match(path)):
        return path
    rest = path[scheme.end() :]
    if "@" in rest and _LOGIN.match(rest):
        raise ValueError(
            f"paths has a URL with a login in it, {scheme[0]}***@...: pass credentials in "
            "storage_options or in the environment"
        )
    address, mark, query = path.partition("?")
    # In a bucket's glob, ? stands for a character.
    if mark and (path.startswith("http") or "=" in query.partition("/")[0]):
        raise ValueError(
            f"paths has a URL with a query, {address}?..., which may be a secret and fits only one "
            "file: use s3://, gs:// or az://, with credentials in storage_options"
        )
    # Otherwise a suffix such as .idx would name another bucket or host.
    return f"{path}/" if is_url(path) and "/" not in rest else path


def typed(name: str, given: Any, wanted: str) -> str:
    """An argument that is one path or URL."""
    if not isinstance(given, str | os.PathLike):
        raise TypeError(f"{name} must be {wanted}, got {show(given)}")
    return os.path.expanduser(checked(os.fsdecode(given)))


def not_found(path: str, cause: str) -> FileNotFoundError:
    if is_plain_http(path):
        cause += "; plain HTTP has no listing, so name each file, or a manifest"
    elif path.startswith("hf:/"):
        cause += "; the Hub's rate limit rules out a read for each sequence, so download the files"
    elif not is_url(path) and is_url(path.replace(":/", "://", 1)):
        cause += "; pathlib drops one of a URL's slashes, so pass it as a str"
    elif not is_url(path) and looks_like_url(path):
        cause += f"; a URL must start with one of {', '.join(_SCHEMES)}"
    return FileNotFoundError(errno.ENOENT, cause, path)


def absolute(path: str) -> str:
    """Keeps links, whose names matter, except before `..`: that is the parent of their target."""
    if is_url(path):
        return path
    if os.pardir in path and os.pardir in (parts := PurePath(path).parts):
        last = len(parts) - parts[::-1].index(os.pardir)
        path = os.path.join(os.path.realpath(os.path.join(*parts[:last])), *parts[last:])
    return os.path.abspath(path)
