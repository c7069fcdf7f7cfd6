"""The .npy files that stand for the arrays which a state only fingerprints."""

from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from shardeck._base import show
from shardeck._cli import files


class ArrayFiles:
    """The values of one flag: `NAME=FILE` for a mixture's source, and `FILE` for all else."""

    def __init__(self, flag: str, given: list[str]) -> None:
        self._flag = flag
        # A path may hold "=" too, as in seed=3/blocks.npy.
        plain = [text for text in given if "=" not in text or Path(text).exists()]
        self._default = plain[-1:]
        self._named = [text for text in given if text not in plain]
        self._unused = {*self._default, *self._named}
        #: The sources that have asked, where None is the whole run.
        self._askers: list[str | None] = []

    def given_for(self, source: str | None) -> str | None:
        own = [text for text in self._named if source is not None and text.startswith(f"{source}=")]
        return next(reversed(own or self._default), None)

    def read(self, source: str | None, why: str) -> NDArray[Any]:
        self._askers.append(source)
        if source is None and self._named and not self._default:
            raise ValueError(
                f"{self._flag} {self._named[-1]}: No such file, and NAME=FILE is only for a "
                "sampler that is a source of a mixture"
            )
        if (text := self.given_for(source)) is None:
            where, how = (f"in source {source!r}: ", f" {source}=FILE") if source else ("", "")
            others = f", where you passed {show(self._named)}" if self._named else ""
            raise ValueError(f"{where}{why}: pass {self._flag}{how}{others}")
        self._unused.discard(text)
        path = text.removeprefix(f"{source}=") if text in self._named else text
        # A shell leaves a ~ that follows "=" as it is.
        return files.read_array(self._flag, Path(path).expanduser())

    def check_all_used(self, why: str) -> None:
        if not self._unused:
            return
        if not self._askers:
            raise ValueError(f"{self._flag} does not apply: {why}")
        sources = [source for source in dict.fromkeys(self._askers) if source is not None]
        raise ValueError(
            f"{self._flag} {min(self._unused)} is not used: give one file for "
            + (f"each of the sources {show(sources)}, as NAME=FILE" if sources else "the whole run")
        )
