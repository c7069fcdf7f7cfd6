"""What a state has had since 09ac931 is taken out, to compare it with one of that release."""

import json

NOTES = ("files", "marks", "rest", "selection")


def without_notes(description):
    return {field: value for field, value in description.items() if field not in NOTES}


def as_released(state):
    order = json.loads(state["order"])
    for parts in order.get("data", {}).values():
        parts[:] = map(without_notes, parts)
    return state | {"order": json.dumps(order, separators=(",", ":"))}
