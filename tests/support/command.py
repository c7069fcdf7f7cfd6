"""The `shardeck` command, run in this process."""

import contextlib
import io
import json
import shlex

from shardeck._cli.command import main


def run(command):
    """Its exit status, output and errors."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            status = main(shlex.split(command))
        except SystemExit as exit:
            status = exit.code
    return status, out.getvalue(), err.getvalue()


def ask(command):
    status, out, err = run(f"{command} --json")
    assert status == 0, err
    return json.loads(out)


def refusal(command):
    status, out, err = run(command)
    assert (status, out) == (2, "")
    return err
