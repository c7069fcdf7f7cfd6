"""Arrow's list columns, as values and offsets. pyarrow is imported only if it is in use."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray


def is_list(kind: Any) -> bool:
    types = sys.modules["pyarrow"].types
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def holds_lists(kind: Any, *, of_masks: bool) -> bool:
    """Whether it is a type for lists of tokens, or of a loss mask's values."""
    types = sys.modules["pyarrow"].types
    if not is_list(kind):
        return False
    return bool(
        types.is_integer(kind.value_type) or (of_masks and types.is_boolean(kind.value_type))
    )


def only_column(table: Any, *, of_masks: bool) -> Any:
    names = [field.name for field in table.schema if holds_lists(field.type, of_masks=of_masks)]
    if len(names) != 1:
        wanted = "loss masks" if of_masks else "token lists"
        raise ValueError(f"pass one column of {wanted}; this table has {table.schema.names}")
    return table.column(names[0])


def flattened(name: str, lists: Any) -> tuple[NDArray[Any], NDArray[Any]]:
    """An array's values, and the offsets of its lists, which count from the first offset.

    Only booleans are copied, since Arrow keeps them as bits.
    """
    if lists.null_count:
        raise ValueError(f"{name} has null documents: drop or fill them")
    if hasattr(lists, "offsets"):
        offsets = lists.offsets.to_numpy()
    else:
        offsets = (lists.offset + np.arange(len(lists) + 1)) * lists.type.list_size
    first, last = int(offsets[0]), int(offsets[-1])
    if not 0 <= first <= last <= len(lists.values):
        raise ValueError(f"{name} is damaged: its offsets lie outside its values")
    values = lists.values[first:last]
    if values.null_count:
        raise ValueError(f"{name} has null tokens: drop or fill them")
    return values.to_numpy(zero_copy_only=False).view(str(values.type)), offsets
