"""Finding a saved state in a file or a checkpoint's folder."""

import io
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from shardeck._base import from_json, show
from shardeck._cli import pickles
from shardeck._cli.output import say
from shardeck._state import codec

States = dict[str, dict[str, Any]]

# What is opened in a folder, and how deep: a run's folder, a checkpoint's, and a part of that.
_SUFFIXES = (".json", ".pt", ".pth", ".pkl", ".pickle", ".bin", ".ckpt", ".tar")
_DEPTH = 3
_LONGEST_PATH = 1000
# A tokenizer's vocabulary has a state's keys too.
_MOST_KEYS = 1000
_HOLDERS = (dict, list, tuple, bytes)
_COMPRESSED = (b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh")


def read_state(path: Path, key: str | None) -> dict[str, Any]:
    states = _states_under(path) if path.is_dir() else _states_at(path)
    if not states:
        raise ValueError(f"{path} holds no shardeck state, a dict with the keys {codec.KEYS}")
    if key in states:
        return states[key]
    chosen = [state for at, state in states.items() if key is None or f"/{key}/" in f"/{at}/"]
    if not chosen or any(state != chosen[0] for state in chosen):
        more = f" and {len(states) - 20} more" if len(states) > 20 else ""
        raise ValueError(
            f"{path} holds states at {sorted(states)[:20]}{more}: choose one with --key"
        )
    return chosen[0]


def _states_under(root: Path) -> States:
    """The states in the shallowest files that hold any."""
    folders, states = [root], States()
    for _ in range(_DEPTH):
        entries = [entry for folder in folders for entry in _entries(folder)]
        # All parts of a distributed checkpoint give the same, so one stands for its folder.
        parts = {entry.parent: entry for entry in entries if _is_sharded(entry)}
        files = [entry for entry in entries if entry.suffix in _SUFFIXES and entry.is_file()]
        for owner, path in (parts | {file: file for file in files}).items():
            try:
                found = _states_at(path)
            except ValueError as error:  # most files have nothing to do with the state
                say("skipped", error)
                continue
            for at, state in found.items():
                states["/".join([*owner.relative_to(root).parts, at]).strip("/")] = state
        if states:
            break
        folders = [entry for entry in entries if entry.is_dir()]
    return states


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError as error:
        say("skipped", f"{folder}: {error.strerror}")
        return []


def _states_at(path: Path) -> States:
    is_sharded = _is_sharded(path) and path.exists()
    try:
        if is_sharded:
            return _states_in(_load_sharded(path.parent))
        with path.open("rb") as file:
            return _states_in(_parse(file if file.seekable() else io.BytesIO(file.read())))
    except OSError as error:
        raise ValueError(f"{error.filename or path}: {error.strerror}") from None
    except Exception as error:  # a damaged pickle or archive can raise nearly anything
        named = path.parent if is_sharded else path
        raise ValueError(f"{named} cannot be read as JSON or a torch checkpoint: {error}") from None


def _parse(file: IO[bytes]) -> Any:
    head, size = file.read(16), file.seek(0, 2)
    file.seek(0)
    if head[4:9] == b"\0\0\0\0{":  # the length of a header, then that header
        raise ValueError("it is in safetensors, which holds only tensors: name its folder")
    if pickles.is_one(head):
        return pickles.load(file)
    if head.startswith(_COMPRESSED):
        raise ValueError("it is compressed: unpack it first")
    pickles.check_size(size)
    data = file.read()
    if not data.strip():
        raise ValueError("the file is empty")
    try:
        return from_json(data, object_pairs_hook=_without_duplicates)
    except UnicodeDecodeError:
        raise ValueError("it is neither text in UTF-8 nor a pickle") from None


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    keys = [key for key, _ in pairs if key in codec.KEYS]
    if "order" in keys and len(set(keys)) < len(keys):
        raise ValueError(f"the key {max(keys, key=keys.count)!r} appears twice")
    return dict(pairs)


def _states_in(contents: Any) -> States:
    """Every state at any depth, by its path of keys."""
    # Items are kept, so that no id is used twice.
    found, seen = {}, dict[int, object]()
    # A path is spelt out only when its turn comes, or a wide list would copy it for every item.
    pending: list[tuple[str, object, Any]] = [("", "", contents)]
    while pending:
        parent, key, item = pending.pop()
        if not isinstance(item, _HOLDERS) or id(item) in seen:
            continue
        seen[id(item)] = item
        path = f"{parent}/{key[:_LONGEST_PATH] if isinstance(key, str) else show(key)}"
        # Three keys are enough, so that a damaged state is found and its fault named.
        if isinstance(item, dict) and sum(key in item for key in codec.KEYS) >= 3:
            if len(item) <= _MOST_KEYS:
                found[path.lstrip("/")] = dict(item)
        elif len(path) <= _LONGEST_PATH:
            pending += [(path, *pair) for pair in _children(item) if isinstance(pair[1], _HOLDERS)]
    return found


def _children(item: Iterable[Any]) -> Iterator[tuple[object, Any]]:
    if isinstance(item, bytes):
        # torchtitan, for one, pickles its loader's state before it saves it.
        if pickles.is_one(item) and all(key.encode() in item for key in codec.KEYS):
            yield 0, pickles.load(io.BytesIO(item))
    elif isinstance(item, dict):
        yield from item.items()
        yield from enumerate(getattr(item, "parts", ()))
    else:
        yield from enumerate(item)


def _is_sharded(path: Path) -> bool:
    return path.name.endswith((".metadata", ".distcp"))


def _load_sharded(folder: Path) -> dict[Any, Any]:
    """`torch.distributed.checkpoint` saves each value under a flat name. This nests them again."""
    # Without collectives, each rank writes an index of its own.
    indexes = sorted(folder.glob("*.metadata"))
    if not indexes:
        raise ValueError("its .metadata is missing, as when a distributed save is interrupted")
    contents: dict[Any, Any] = {}
    for path in indexes:
        with path.open("rb") as file:
            index = pickles.load(file)
        read = Counter[Path]()
        nesting = index.get("planner_data") or {}
        for entry, place in index["storage_data"].items():
            name = entry["fqn"]
            if "chunks" in index["state_dict_metadata"][name]:  # a tensor
                continue
            *parents, key = nesting.get(name, [name])
            owner = contents
            for parent in parents:
                owner = owner.setdefault(parent, {})
            owner[key] = _value_at(folder, place, read)
    return contents


def _value_at(folder: Path, place: dict[str, Any], read: Counter[Path]) -> Any:
    """`read` counts the bytes taken from each file."""
    if transforms := place.get("transform_descriptors"):
        raise ValueError(
            f"it was saved through {', '.join(transforms)}: load it with torch, and save the "
            "loader's state as JSON"
        )
    if place["length"] > pickles.MAX_BYTES:
        return None
    path = (folder / place["relative_path"]).resolve()
    offset, length, size = place["offset"], place["length"], path.stat().st_size
    if offset + length > size:
        raise ValueError(f"{place['relative_path']} ends too soon, as when a copy is interrupted")
    read[path] += length
    if length < 0 or read[path] > size:
        raise ValueError(f"its .metadata is damaged: values overlap in {place['relative_path']}")
    with path.open("rb") as file:
        file.seek(offset)
        data = file.read(length)
    # A planner may store bytes of its own making.
    return pickles.load(io.BytesIO(data)) if pickles.is_one(data) else None
