"""An mkdocs hook. Pages link to files elsewhere in the repository; the site gets copies."""

import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

DOCS = Path(__file__).parent
LINK = re.compile(r"\]\(\.\./([^)]+)\)")


def on_files(files: Files, config: Any) -> None:
    for path in {path for page in DOCS.glob("*.md") for path in LINK.findall(page.read_text())}:
        # As text, which a browser shows instead of downloading.
        files.append(File.generated(config, f"{path}.txt", abs_src_path=str(DOCS.parent / path)))


def on_page_markdown(markdown: str, **_: Any) -> str:
    return LINK.sub(r"](\1.txt)", markdown)
