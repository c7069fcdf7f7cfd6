"""Answers as tables."""

import re
import textwrap

from shardeck._base import format_cell, format_table, printable
from shardeck._cli.run import Answer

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
    table = format_table(header, [[row[name] for name in names] for row in rows])
    if "text" not in rows[0]:
        return table
    top, *lines = table.split("\n")
    texts = (f"{line}\n{_quoted(row['text'])}" for line, row in zip(lines, rows, strict=False))
    return "\n".join([top, *texts])


def _quoted(text: str) -> str:
    shown = _CONTROLS.sub(lambda match: printable(match[0]), text)
    return textwrap.indent(shown, "    | ", lambda line: True).removesuffix("\n")
