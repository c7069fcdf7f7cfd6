"""Tokens as text."""

from collections.abc import Callable
from itertools import groupby
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

Decode = Callable[[NDArray[Any]], str]


def decoder(name: str) -> Decode:
    """A token that the tokenizer does not know is shown as its number, not dropped."""
    known, decode = (256, _from_bytes) if name == "bytes" else _from_tokenizers(name)

    def text_of(tokens: NDArray[Any]) -> str:
        return "".join(
            decode(list(run)) if is_known else "".join(f"<{token}>" for token in run)
            for is_known, run in groupby(tokens.tolist(), lambda token: 0 <= token < known)
        )

    return text_of


def _from_bytes(tokens: list[int]) -> str:
    return bytes(tokens).decode(errors="replace")


def _from_tokenizers(name: str) -> tuple[int, Callable[[list[int]], str]]:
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
