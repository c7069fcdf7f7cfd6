"""The saved state's format. `docs/resume.md` describes it."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from shardeck._base import checks
from shardeck._base.checks import show

VERSION = 1
KEYS = ("version", "epoch", "position", "order")
#: Room for ten million weights, but not for a state that takes minutes to parse.
MAX_ORDER_LENGTH = 2**28


class Bookmark(NamedTuple):
    """What windowed batches need, beside a position, to resume without recounting the epoch."""

    window: int
    first_batch: int
    end: int  # where `steps_per_epoch` ends this epoch, or 0
    digest: int  # of the window's lengths, which decide what its earlier batches held


class Position(NamedTuple):
    """A position in the order of one epoch."""

    epoch: int
    #: How far into the epoch. Saved state calls it the position.
    offset: int = 0
    finished: bool = False
    bookmark: Bookmark | None = None
    #: What an offset other than 0 counts.
    unit: str = "samples"
    #: In a scheduled run, how many of those belong to an update that is not over.
    into_update: int = 0


def to_json(description: object) -> str:
    return json.dumps(description, separators=(",", ":"))


def write(position: Position, order_json: str, data_json: str | None = None) -> dict[str, Any]:
    # Spliced, since a large mixture's description is too slow to encode at every step.
    if data_json is not None:
        order_json = f'{order_json[:-1]},"data":{data_json}}}'
    if position.bookmark is not None:
        order_json = f'{order_json[:-1]},"bookmark":{to_json(position.bookmark)}}}'
    return dict(zip(KEYS, (VERSION, position.epoch, position.offset, order_json), strict=True))


def read(state: object) -> tuple[Position, dict[str, Any]]:
    """A state's position and its order's description. Whether they fit an order is not checked."""
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be a dict from state_dict(), got {show(state)}")
    version = checks.integer("state's version", state.get("version", VERSION), 1)
    if version > VERSION:
        raise ValueError(
            f"state's version {version} is newer than this release reads ({VERSION}): "
            "upgrade shardeck"
        )
    for key in KEYS:
        if key not in state:
            raise ValueError(f"state is missing the key {key!r}{_hint_at_inner_state(state)}")
    for key in state:
        if key not in KEYS:
            raise ValueError(f"state has the unknown key {show(key)}")
    epoch = checks.integer("state's epoch", state["epoch"])
    position = checks.integer("state's position", state["position"])
    description = _read_order(state["order"])
    return Position(epoch, position, bookmark=_pop_bookmark(description)), description


def _hint_at_inner_state(state: Mapping[Any, Any]) -> str:
    for key, value in state.items():
        if isinstance(value, Mapping) and all(own in value for own in KEYS):
            return f". This is a whole checkpoint: pass its [{show(key)}]"
    if sum(key in state for key in KEYS) < 3:
        return ". Pass what state_dict() returned, and not a whole checkpoint that holds it"
    return ""


def _read_order(text: object) -> dict[str, Any]:
    if not isinstance(text, str):
        raise TypeError(f"state's order must be a JSON string, got {show(text)}")
    if len(text) > MAX_ORDER_LENGTH:
        raise ValueError(f"state's order is too long: {len(text)} characters, over 2**28")
    try:
        description = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"state's order is damaged ({error}): {show(text)}") from None
    if not isinstance(description, dict):
        raise ValueError(f"state's order must be a JSON object, got {show(text)}")
    return description


def _pop_bookmark(description: dict[str, Any]) -> Bookmark | None:
    if "bookmark" not in description:
        return None
    fields = description.pop("bookmark")
    if not isinstance(fields, list) or len(fields) != len(Bookmark._fields):
        raise ValueError(f"state's bookmark must be four integers, got {show(fields)}")
    return Bookmark(*(checks.integer("state's bookmark", field) for field in fields))


def pop_data(description: dict[str, Any]) -> dict[str, list[dict[str, Any]]]:
    """Takes the datasets' fingerprints out of a description. They are no part of the order."""
    data = description.pop("data", {})
    if not isinstance(data, dict) or not all(
        isinstance(source, list) and all(isinstance(part, dict) for part in source)
        for source in data.values()
    ):
        raise ValueError(f"state's order is damaged: data is {show(data)}")
    return data
