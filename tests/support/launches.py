"""Modules of `check_*` functions, which `support.on_ranks` runs on every rank of one launch."""

import json
import os
import re

import pytest

from support.processes import TESTS, finish, job, logs


def checks_of(launches):
    """(launch, check) for each check. `launches` gives (processes, modules) by name."""
    found = (
        (launch, f"{module}.{name}")
        for launch, (_, modules) in launches.items()
        for module in modules
        for name in re.findall(r"^def (check_\w+)", _source_of(module), re.M)
    )
    return [(launch, check) for launch, check in found if os.getenv("ONLY", "") in check]


def _source_of(module):
    return TESTS.joinpath(*module.split(".")).with_suffix(".py").read_text()


def run_checks(size, modules, folder, backend="gloo", **extra):
    """For each rank, its finished checks with their tracebacks or None; and the logs."""
    with job(size, ["-m", "support.on_ranks", backend, *modules], folder, **extra) as ranks:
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
