"""Saved states, each damaged in one random place."""

import json


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


JUNK = [
    None,
    True,
    -1,
    0,
    1,
    7,
    2**63,
    2**64,
    10**400,
    0.5,
    float("nan"),
    float("inf"),
    "",
    "x" * 5000,
    [],
    {},
    [[]],
    [0] * 5000,
    [[0, []]],
    {"kind": "tokens"},
    nested(200),
]


def damage(value, rng):
    """Replaces, drops or repeats one part, at a random depth."""
    if not isinstance(value, dict | list) or not value or rng.random() < 0.15:
        return rng.choice(JUNK)
    value = value.copy()
    at = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.15:
        del value[at]
    elif isinstance(value, list) and rng.random() < 0.15:
        value.append(value[at])
    else:
        value[at] = damage(value[at], rng)
    return value


def damaged_states(state, rng):
    text = state["order"]
    for _ in range(400):
        at = rng.randrange(len(text))
        yield damage(state, rng)
        yield state | {"order": json.dumps(damage(json.loads(text), rng))}
        yield state | {
            "order": text[:at]
            + rng.choice(['"', "[", "{", "9", "-", "\0", ""])
            + text[at + rng.choice([0, 1, 999]) :]
        }
