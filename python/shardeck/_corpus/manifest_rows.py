"""A manifest's list of values for each file, and the facts that those lists share."""

import os
from collections.abc import Sequence
from typing import Any

from shardeck._files import manifests
from shardeck._formats import Part, Parts, Table, mds

# A list has two more values if some loss mask was named, and in version 2 two more again.
_USUAL, _WITH_MASKS, _WITH_ENDS = 11, 13, 15


def read(facts: dict[str, Any], folder: str) -> Parts:
    paths, *columns = zip(*facts.pop("files"), strict=True)
    if (values := 1 + len(columns)) not in (_USUAL, _WITH_MASKS, _WITH_ENDS):
        raise ValueError(f"a file has {values} values, and not {_USUAL}")
    nones, zeros = (None,) * len(paths), (0,) * len(paths)
    later: list[Sequence[Any]] = [*columns, *(nones, zeros, nones, nones)[values - _USUAL :]]
    *usual, masks, headers, offsets, layouts = later
    if any(masks):
        masks = [mask and manifests.located(mask, folder) for mask in masks]
    tables: Sequence[Table | None] = nones
    if own := facts.get("table"):
        table = Table(manifests.located(own["path"], folder), own["size"], own["checksum"])
        tables = [None if offset is None else table for offset in offsets]
    if known := list(map(mds.checked_layout, facts.get("columns", ()))):
        layouts = [known[number] for number in layouts]
    offsets = [offset or 0 for offset in offsets] if own else zeros
    located = manifests.all_located(paths, folder)
    parts = Parts([located, *usual, masks, headers, tables, offsets, layouts if known else nones])
    if any((part.format == "mds") != bool(known) for part in parts.kinds):
        raise ValueError("MDS shards have columns, and no other files do")
    return parts


def written(parts: Sequence[Part], folder: str) -> tuple[int, dict[str, Any], list[Any]]:
    """The version, the shared facts and the lists. The parts have at most one table."""
    facts: dict[str, Any] = {}
    if table := next((part.table for part in parts if part.table), None):
        name = os.path.basename(table.path)
        facts["table"] = {"path": name, "size": table.size, "checksum": table.checksum}
    if layouts := list(dict.fromkeys(part.layout for part in parts if part.layout is not None)):
        facts["columns"] = layouts
    numbers = {layout: number for number, layout in enumerate(layouts)}
    values = _WITH_MASKS if any(part.loss_path for part in parts) else _USUAL
    rows = []
    for part in parts:
        mask = part.loss_path and manifests.relative(part.loss_path, folder)
        row = part._replace(path=manifests.relative(part.path, folder), loss_path=mask)
        ends = (
            part.table and part.table_offset,
            None if part.layout is None else numbers[part.layout],
        )
        rows.append(row[:_WITH_MASKS] + ends if facts else row[:values])
    return 2 if facts else 1, facts, rows
