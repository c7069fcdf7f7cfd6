"""Modules of `check_*` functions, which `python -m on_ranks` runs on every rank of one launch."""

import json
import os
import re

import pytest

from support.processes import finish, job, logs


def checks_in(file):
    names = re.findall(r"^def (check_\w+)", file.read_text(), re.M)
    return [name for name in names if os.getenv("ONLY", "") in name]


def run_checks(size, arguments, folder, **extra):
    """For each rank, its finished checks with their tracebacks or None; and the logs."""
    with job(size, ["-m", "on_ranks", *arguments], folder, **extra) as ranks:
        finish(ranks)
    files = [folder / f"outcomes{rank}.jsonl" for rank in range(size)]
    lines = [file.read_text().splitlines() if file.exists() else [] for file in files]
    return [dict(map(json.loads, rank)) for rank in lines], logs(folder)


def assert_passed(check, ranks, log):
    failures = [
        f"rank {rank}: {found[check]}" for rank, found in enumerate(ranks) if found.get(check)
    ]
    if unfinished := [rank for rank, found in enumerate(ranks) if check not in found]:
        failures.append(f"ranks {unfinished} did not finish:\n{log}")
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)
