"""What the command prints: tables and tokens' text, and on standard error notes and progress."""

import os
import re
import sys
import textwrap
import warnings
from collections.abc import Callable
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from tqdm import tqdm

from shardeck._base import format_cell, format_table, printable
from shardeck._formats import label

Answer = dict[str, Any]
Decode = Callable[[NDArray[Any]], str]

# A document may hold anything, and these would act on the terminal.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def for_people(answer: Answer) -> str:
    facts = {
        printable(name.replace("_", " ")): format_cell(value)
        for name, value in answer.items()
        if not isinstance(value, list) and name != "text"
    }
    width = max(map(len, facts))
    parts = ["\n".join(f"{name:{width}}  {value}" for name, value in facts.items())]
    parts += [_table(rows) for rows in answer.values() if isinstance(rows, list)]
    if "text" in answer:
        parts.append(_quoted(answer["text"]))
    return "\n\n".join(parts)


def _table(rows: list[Answer]) -> str:
    """A row's text goes under it."""
    if not rows:
        return "none"
    names = [name for name in rows[0] if name != "text"]
    header = [name.replace("_", " ") for name in names]
    top, *lines = format_table(header, [[row[name] for name in names] for row in rows]).split("\n")
    if "text" in rows[0]:
        lines = [f"{line}\n{_quoted(row['text'])}" for line, row in zip(lines, rows, strict=True)]
    return "\n".join([top, *lines])


def _quoted(text: str) -> str:
    shown = _CONTROLS.sub(lambda match: printable(match[0]), text)
    return textwrap.indent(shown, "    | ", lambda line: True).removesuffix("\n")


def decoder(name: str) -> Decode:
    """A token that the tokenizer does not know is shown as its number, not dropped."""
    known, decode = _tokenizer(name)

    def text_of(tokens: NDArray[Any]) -> str:
        return "".join(
            decode(list(run)) if is_known else "".join(f"<{token}>" for token in run)
            for is_known, run in groupby(tokens.tolist(), lambda token: 0 <= token < known)
        )

    return text_of


def _tokenizer(name: str) -> tuple[int, Callable[[list[int]], str]]:
    """Its number of tokens, and what decodes those."""
    if name == "bytes":
        return 256, lambda tokens: bytes(tokens).decode(errors="replace")
    try:
        from tokenizers import Tokenizer
    except ImportError:
        raise ValueError("--tokenizer needs tokenizers: pip install tokenizers") from None
    path = Path(name).expanduser()
    path = path / "tokenizer.json" if path.is_dir() else path
    try:
        is_local = path.exists() or path.suffix == ".json"
        tokenizer = Tokenizer.from_file(str(path)) if is_local else Tokenizer.from_pretrained(name)
    except Exception as error:  # the library raises the base class
        raise ValueError(
            f"--tokenizer {name} must be 'bytes', a tokenizer.json, its folder, or a model on the "
            f"Hugging Face Hub that has one: {error}"
        ) from None
    size = max(tokenizer.get_vocab().values(), default=-1) + 1
    return size, lambda tokens: tokenizer.decode(tokens, skip_special_tokens=False)


def short_path(path: str) -> str:
    return label(path).removeprefix(os.path.join(os.getcwd(), ""))


def say(kind: str, message: object) -> None:
    print(f"shardeck: {kind}: {printable(str(message))}", file=sys.stderr)


def show_warnings_plainly() -> None:
    """Says each warning once, without Python's file name and line of source."""
    say_once = cache(lambda text: say("warning", text))
    warnings.filterwarnings("always", "shardeck: ")
    warnings.showwarning = lambda message, *_: say_once(str(message).removeprefix("shardeck: "))


class _Log:
    """Standard error where it is no terminal: each drawing of a bar gets its own line."""

    def write(self, text: str) -> None:
        if line := text.strip():
            print(line, file=sys.stderr, flush=True)


def progress_bar(name: str, total: int = 1, *, is_shown: bool = True) -> tqdm:
    return tqdm(
        desc=name,
        total=max(total, 1),
        disable=not is_shown,
        bar_format="{desc} [{bar:40}] {percentage:3.0f}%",
        ascii=".#",
        miniters=0,
        **({} if sys.stderr.isatty() else {"file": _Log(), "mininterval": 30}),
    )
