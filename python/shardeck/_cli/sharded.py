"""What a folder from `torch.distributed.checkpoint` holds beside its tensors."""

import io
from collections import Counter
from pathlib import Path
from typing import Any

from shardeck._cli import pickles


def is_part(path: Path) -> bool:
    return path.name.endswith((".metadata", ".distcp"))


def load(folder: Path) -> dict[Any, Any]:
    """Each value is saved apart, under a flat name. This nests them again."""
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
