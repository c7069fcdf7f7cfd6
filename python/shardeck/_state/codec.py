"""The saved state's format. `docs/resume.md` describes it."""

from collections.abc import Mapping
from typing import Any

from shardeck._base import MAX_ORDER_LENGTH, Bookmark, Position, checks, from_json, show, to_json
from shardeck._state.descriptions import Data, Description

VERSION = 1
KEYS = ("version", "epoch", "position", "order")
#: Each stage of a corpus may add to the cost of a sequence, and to the depth of a recursion.
MOST_STAGES = 100


def write(
    position: Position,
    order_json: str,
    data_json: str | None = None,
    recipe_json: str | None = None,
) -> dict[str, Any]:
    # Spliced, since a large mixture's description is too slow to encode at every step.
    if data_json is not None:
        order_json = f'{order_json[:-1]},"data":{data_json}}}'
    if recipe_json is not None:
        order_json = f'{order_json[:-1]},"recipe":{recipe_json}}}'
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
        description = from_json(text)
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


def pop_data(description: dict[str, Any]) -> Data:
    """Takes the datasets' fingerprints out of a description. They are no part of the order."""
    description.pop("recipe", None)  # nor is this
    data = description.pop("data", {})
    are_lists = isinstance(data, dict) and all(isinstance(parts, list) for parts in data.values())
    if not (are_lists and all(isinstance(part, dict) for parts in data.values() for part in parts)):
        raise ValueError(f"state's order is damaged: data is {show(data)}")
    for part in (part for parts in data.values() for part in parts):
        _spell_out_stages(data, part)
    return {name: list(map(Description, parts)) for name, parts in data.items()}


def data_to_json(data: Data) -> str:
    """A rest names the dataset whose earlier stages it shares, so a state grows linearly."""
    keys = {
        to_json([len(stages), stages[-1]]): (name, at)
        for name, parts in data.items()
        for at, part in enumerate(parts)
        if isinstance(stages := part.get("after"), list) and stages
    }

    def shortened(part: dict[str, Any]) -> dict[str, Any]:
        if isinstance(stages := part.get("after"), list) and len(stages) > 1:
            key = keys.get(to_json([len(stages) - 1, stages[-2]]))
            if key and data[key[0]][key[1]]["after"] == stages[:-1]:
                return part | {"after": [key, stages[-1]]}
        return part

    return to_json({name: list(map(shortened, parts)) for name, parts in data.items()})


def _spell_out_stages(data: Data, part: dict[str, Any], depth: int = 0) -> None:
    stages = part.get("after")
    if not (isinstance(stages, list) and stages and isinstance(stages[0], list)):
        return
    try:
        name, at = stages[0]
        earlier = data[name][at]
        if depth < MOST_STAGES:
            _spell_out_stages(data, earlier, depth + 1)
        if depth == MOST_STAGES or len(earlier["after"]) >= MOST_STAGES:
            raise ValueError("it has too many stages")
        part["after"] = earlier["after"] + stages[1:]
    except (LookupError, TypeError, ValueError):
        raise ValueError(f"state's order is damaged: after is {show(stages)}") from None
