"""Runs each page's blocks in turn, in one namespace a page, inside a process group."""

import contextlib
import gc
import importlib
import io
import re
import shlex
import sys
from pathlib import Path

import torch.distributed as dist
import torch.distributed.nn  # noqa: F401 (if first imported under a process group, it keeps it)

from support.processes import ROOT, python

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks_of(page):
    return re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(), re.M | re.S)


def run(page):
    namespace, printed = {"__name__": "page"}, None
    for language, code in blocks_of(page):
        if language == "python":
            with contextlib.redirect_stdout(io.StringIO()) as output:
                exec(compile(code, str(page), "exec"), namespace)
            printed = output.getvalue()
        elif language == "yaml" and code.startswith("# "):  # which names its file
            Path(code[2 : code.index("\n")]).write_text(code)
        elif language == "text":
            assert printed == code, f"{page.name} should show:\n{printed}"
        elif language == "console":
            command, shown = code.removeprefix("$ ").split("\n", 1)
            printed = python("-m", *shlex.split(command))
            assert printed == shown, f"{page.name} should show:\n{printed}"


if __name__ == "__main__":
    dist.init_process_group("gloo")
    sys.path.append(str(ROOT / "examples"))
    importlib.import_module("pretrain").tokenize(Path("run"))  # the files that the README opens
    for page in PAGES:
        run(page)
        print("page passed")
    gc.collect()  # the pages' meshes and models, which hold the group
    dist.destroy_process_group()
