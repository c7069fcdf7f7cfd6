"""Every code block in the README and the docs runs, and prints what the page shows."""

import re

import pytest
from support.pages import PAGES, blocks_of
from support.processes import ROOT, job, logs, wait

# Set-up commands cannot run from inside the tests that they set up. These scripts run them.
RUN_BY_CI = {
    "pip install .": '"git+file://$checkout" .;',
    "make demo": "\nmake demo\n",
    "make test": "\nmake test\n",
}


@pytest.mark.slow
def test_python_and_console_blocks(tmp_path):
    with job(1, ["-m", "support.pages"], tmp_path) as ranks:
        assert wait(ranks), logs(tmp_path)
    assert (tmp_path / "rank0.log").read_text().count("page passed") == len(PAGES)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_shell_blocks_are_run_by_ci_and_links_lead_somewhere(page):
    scripts = "".join(script.read_text() for script in (ROOT / ".ci").iterdir())
    for language, code in blocks_of(page):
        assert language in ("python", "text", "console", "sh")
        for line in code.splitlines() if language == "sh" else ():
            assert RUN_BY_CI[line.split("#")[0].strip()] in scripts
    for target, anchor in re.findall(r"\]\(([^)#]+)#?([^)]*)\)", page.read_text()):
        assert (page.parent / target).exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.M)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
