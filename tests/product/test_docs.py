"""Every Python and console block in the README and the docs runs, and prints what it shows."""

import ast
import re

import pytest
from support.pages import PAGES, blocks_of
from support.processes import ROOT, free_port, job, logs, python, wait

import shardeck


@pytest.mark.slow
def test_python_and_console_blocks(tmp_path):
    with job(1, ["-m", "support.pages"], tmp_path) as ranks:
        assert wait(ranks), logs(tmp_path)
    assert (tmp_path / "rank0.log").read_text().count("page passed") == len(PAGES)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_blocks_have_a_known_language_and_links_lead_somewhere(page):
    assert {language for language, _ in blocks_of(page)} <= {
        "python",
        "py",  # It needs a server, or a framework of `make hosts`.
        "text",
        "console",
        "sh",
        "log",
        "yaml",
    }
    for target, anchor in re.findall(r"\]\(([^)#]+)#?([^)]*)\)", page.read_text()):
        assert (page.parent / target).exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.M)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


@pytest.mark.slow
def test_the_first_page_resumes_under_torchrun(tmp_path):
    blocks = blocks_of(ROOT / "docs/index.md")
    (script,) = (code for language, code in blocks if language == "python")
    (tmp_path / "first.py").write_text(script)
    first, second = (code for language, code in blocks if language == "log")
    for shown in (first, second):
        launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2"]
        output = python(*launcher, f"--master-port={free_port()}", "first.py", cwd=tmp_path)
        printed = [line for line in output.splitlines() if line.startswith("rank")]
        assert sorted(printed) == sorted(shown.splitlines())


def test_the_readmes_recipe_is_well_formed(tmp_path):
    (text,) = (code for language, code in blocks_of(ROOT / "README.md") if language == "yaml")
    (tmp_path / "recipe.yaml").write_text(text)
    with pytest.raises(FileNotFoundError, match=r"sources\.web: no such file"):
        shardeck.Recipe(tmp_path / "recipe.yaml")  # Sources are opened once all of it is read.


def test_every_listed_error_is_one_that_the_code_gives():
    trees = (ast.parse(file.read_text()) for file in (ROOT / "python").rglob("*.py"))
    nodes = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    messages = [str(node.value) for node in nodes]
    messages += [file.read_text() for file in (ROOT / "rust").rglob("*.rs")]
    listed = re.findall(r"^\| `([^`]+)`", (ROOT / "docs/errors.md").read_text(), re.M)
    assert len(listed) > 20
    assert [text for text in listed if not any(text in message for message in messages)] == []


def test_the_reference_has_every_public_name():
    listed = re.findall(r"^::: (\S+)", (ROOT / "docs/api.md").read_text(), re.M)
    core = {name for name in listed if ".integrations." not in name}
    assert core == {f"shardeck.{name}" for name in shardeck.__all__ if name != "__version__"}
