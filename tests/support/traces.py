"""What the pretraining examples write with --trace."""

import json
from collections import defaultdict


def traced(path):
    return list(map(json.loads, path.read_text().split("\n")[:-1])) if path.exists() else []


def sequences_by_update(lines):
    """An update that a restart took again counts as that restart had it."""
    tries = defaultdict(list)
    for process, update, shares in lines:
        tries[update, process] += [checksum for share in shares for checksum in share]
    return {update: sequences for (update, _), sequences in tries.items()}
