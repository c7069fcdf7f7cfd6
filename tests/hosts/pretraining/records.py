"""What each rank of a job wrote down: the rows that its model was given, and what was logged."""

import json
import time
from collections import defaultdict

from support.processes import logs


class Record:
    def __init__(self, folder):
        self.folder, self.ranks = folder, []
        for file in sorted(folder.glob("rank*.jsonl")):
            self.ranks.append(rank := defaultdict(lambda: defaultdict(list)))
            for line in map(json.loads, file.read_text().splitlines()):
                rank[line["kind"]][line["step"]].append(line["value"])

    def rows(self, kind, ranks=slice(None)):
        """By step, in an order that does not depend on the ranks."""
        chosen = [rank[kind] for rank in self.ranks[ranks]]
        return {step: in_order(row for rank in chosen for row in rank[step]) for step in chosen[0]}

    def logged(self, kind):
        return {step: value for step, (value,) in self.ranks[-1][kind].items()}


def in_order(rows):
    return sorted(rows, key=lambda row: json.dumps(row, sort_keys=True))


def between(first, last, by_step):
    return {step: by_step[step] for step in range(first, last + 1)}


def wait_until_stalled(ranks, folder):
    deadline = time.monotonic() + 300
    while len(list(folder.glob("stalled*"))) < len(ranks):
        assert time.monotonic() < deadline, logs(folder)
        assert all(rank.poll() is None for rank in ranks), logs(folder)
        time.sleep(0.1)
