"""The values of a recipe's file or dict, each with its place, which an error names."""

import difflib
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from fractions import Fraction
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

import yaml

from shardeck._base import numerals, show

Key: TypeAlias = tuple[str, ...]

_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = {
    _TAG + tag
    for tag in ("null", "bool", "int", "float", "str", "timestamp", "seq", "map", "merge")
}
_FLAGS = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)
#: A hundred stages of so many tokens still fit a position.
_MOST = 2**56


class Origin(NamedTuple):
    """A recipe's file, and the line of each key that has been read."""

    name: str
    lines: dict[Key, int]

    def place(self, key: Key) -> str:
        known = (key[:size] for size in range(len(key), 0, -1))
        line = next((f", line {self.lines[at]}" for at in known if at in self.lines), "")
        return f"{self.name}{line}: {'.'.join(key)}" if key else self.name

    def refusal(self, key: Key, problem: str) -> ValueError:
        return ValueError(f"{self.place(key)} {problem}")

    @contextmanager
    def blaming(self, key: Key) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError as error:
            cause = f"{self.place(key)}: {error.strerror}"
            raise FileNotFoundError(error.errno, cause, error.filename) from None
        except (ValueError, TypeError, IndexError) as error:
            raise ValueError(f"{self.place(key)}: {error}") from None


def parsed(name: str, content: bytes) -> "Entry":
    """The parser builds no object, and guesses no type: each scalar stays the text that it is."""
    try:
        return Entry(yaml.compose(content, yaml.SafeLoader), (), Origin(name, {}))
    except yaml.MarkedYAMLError as error:  # Its own text quotes the line, which may hold a secret.
        marks = (error.context, error.context_mark), (error.problem, error.problem_mark)
        cause = ", ".join(
            f"{what}{f' (line {at.line + 1})' if at else ''}" for what, at in marks if what
        )
        cause += ". It has a no-break space, as pasted text may" * ("\xa0".encode() in content)
        raise ValueError(f"{name} is not valid YAML: {cause}") from None
    except yaml.reader.ReaderError as error:
        line = content.count(b"\n", 0, error.position) + 1
        raise ValueError(f"{name}, line {line}: {error.reason}. Save it as UTF-8 text") from None
    except RecursionError:
        raise ValueError(f"{name} is nested too deeply") from None


def nearest(given: str, known: Collection[str]) -> str:
    """What ends the error for an unknown name."""
    if close := difflib.get_close_matches(given.lower(), known, 1):
        return f"did you mean {close[0]!r}?"
    return f"choose from {', '.join(list(known)[:20])}"


class Entry(NamedTuple):
    """Its value is a node of the file, or else what a dict holds."""

    value: Any
    key: Key
    origin: Origin

    def refusal(self, problem: str) -> ValueError:
        return self.origin.refusal(self.key, problem)

    def at(self, name: str, value: Any, line_of: Any) -> "Entry":
        entry = Entry(value, (*self.key, name), self.origin)
        if isinstance(value, yaml.Node):
            self.origin.lines[entry.key] = line_of.start_mark.line + 1
            if value.tag not in _PLAIN_TAGS:
                raise entry.refusal(f"has the tag {show(value.tag)}, but a recipe is plain data")
        return entry

    @property
    def is_mapping(self) -> bool:
        return isinstance(self.value, yaml.MappingNode | Mapping)

    @property
    def is_list(self) -> bool:
        is_text = isinstance(self.value, str | bytes)
        return isinstance(self.value, yaml.SequenceNode | Sequence) and not is_text

    @property
    def is_null(self) -> bool:
        """Said in so many words. A value that was only left out is an error."""
        if isinstance(self.value, yaml.ScalarNode):
            return self.value.tag == f"{_TAG}null" and bool(self.value.value)
        return self.value is None

    def entries(
        self, known: Collection[str] | None = None, what: str = "key"
    ) -> dict[str, "Entry"]:
        try:
            found = self._entries({})
        except RecursionError:
            raise self.refusal("merges itself") from None
        for name in (name for name in found if known is not None and name not in known):
            raise found[name].refusal(f"is an unknown {what}: {nearest(name, known or ())}")
        return found

    def _entries(self, merges: dict[int, dict[str, "Entry"]]) -> dict[str, "Entry"]:
        if not self.is_mapping:
            raise self.refusal("must have keys and values, as in `key: value`")
        pairs = self.value.value if isinstance(self.value, yaml.Node) else self.value.items()
        merged: dict[str, Entry] = {}
        own: dict[str, Entry] = {}
        for key, value in pairs:
            name = self._replace(value=key).text()
            first = self.origin.lines.get((*self.key, name))
            entry = self.at(name, value, key)
            if name.isdigit() and getattr(value, "value", None) == "":
                raise entry.refusal(
                    "has no value. Inside braces a comma ends a number: write 1_000 or 0.5"
                )
            if name in own:
                raise entry.refusal(f"is given twice{f', first on line {first}' if first else ''}")
            own[name] = entry
        if (others := own.pop("<<", None)) is not None:
            for other in reversed(others.items() if others.is_list else [others]):
                if id(other.value) not in merges:
                    merges[id(other.value)] = Entry._entries(
                        self._replace(value=other.value), merges
                    )
                merged |= merges[id(other.value)]
        return merged | own

    def items(self) -> list["Entry"]:
        if not self.is_list:
            raise self.refusal("must be a list, with `- ` before each item")
        values = self.value.value if isinstance(self.value, yaml.Node) else self.value
        return [self.at(str(number), value, value) for number, value in enumerate(values)]

    def text(self) -> str:
        value = self.value.value if isinstance(self.value, yaml.ScalarNode) else self.value
        if isinstance(value, os.PathLike):
            value = os.fsdecode(value)
        elif isinstance(value, Real):
            value = str(value).removesuffix(".0")
        if not isinstance(value, str):
            raise self.refusal("must be a single value")
        if not value.strip():
            raise self.refusal("has no value")
        return value

    def whole(self, low: int = 0, high: int = _MOST) -> int:
        number = numerals.whole(text := self.text().strip())
        if number is None:
            raise self.refusal(
                f"must be a whole number such as 300B, 6e5 or 1_000, got {show(text)}"
            )
        if not low <= number <= high:
            raise self.refusal(f"must be between {low} and {high:,}, got {show(text)}")
        return number

    @property
    def is_percent(self) -> bool:
        return self.text().rstrip().endswith("%")

    def number(self) -> Fraction:
        number = numerals.number((text := self.text().strip()).removesuffix("%"))
        if number is None or not 0 <= number <= _MOST:
            raise self.refusal(
                f"must be a number such as 4 or 0.5, and not negative, got {show(text)}"
            )
        return number / (100 if self.is_percent else 1)

    def choice(self, *choices: str | bool) -> Any:
        word = self.text().strip().lower()
        if (chosen := _FLAGS.get(word, word)) not in choices:
            words = [str(choice).lower() for choice in choices]
            raise self.refusal(f"cannot be {show(word)}: {nearest(word, words)}")
        return chosen
