"""What orders and batchings have in common: saved state describes them, and can rebuild them."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from functools import cached_property
from types import MappingProxyType
from typing import Any, ClassVar, TypeVar

from numpy.typing import NDArray

from shardeck import _core
from shardeck._base.checks import show
from shardeck._base.copies import changed, without_caches
from shardeck._base.json_text import to_json

_Self = TypeVar("_Self", bound="Described")


class Inputs:
    """What a description does not hold, such as arrays. The command supplies its flags."""

    def get(self, name: str, default: Any = None) -> Any:
        return default

    def need(self, name: str, why: str) -> Any:
        raise ValueError(f"{why}, and ask the shardeck command")

    def of_source(self, name: str) -> "Inputs":
        """The inputs of the order that is a mixture's source of this name, or number."""
        return self


def not_held(what: str) -> str:
    """Why an array is needed, for `Inputs.need`."""
    return f"this order needs {what}, which a state does not hold; save them with numpy.save"


class Described(ABC):
    """Parameters that never change, which saved state can recognise."""

    #: Names the class in a description. Setting it is all that registers the class.
    kind: ClassVar[str]
    #: The arrays that a description only fingerprints, each with a few words of help.
    arrays: ClassVar[Mapping[str, str]] = MappingProxyType({})
    #: Fields that a description may lack, and that `check_same` leaves out.
    _optional: ClassVar[Collection[str]] = ()
    #: Fields that a description has only if they differ from these values.
    _implied: ClassVar[Mapping[str, Any]] = MappingProxyType({})

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """Everything that decides the values, as JSON data. It is part of the state format."""

    @classmethod
    @abstractmethod
    def from_description(cls: type[_Self], saved: dict[str, Any], inputs: Inputs) -> _Self:
        """The one that `describe` gave `saved` for. A missing field may raise KeyError."""

    @cached_property
    def json(self) -> str:
        return to_json(self.describe())

    replace, __getstate__ = changed, without_caches

    def check_same(self, saved: dict[str, Any], but: Collection[str] = (), hint: str = "") -> None:
        """Raises for the first field, other than those in `but`, in which `saved` differs."""
        own = self.describe()
        implied = {name: value for name, value in self._implied.items() if name in own | saved}
        own, saved = (
            each | {k: each.get(k, v) for k, v in implied.items()} for each in (own, saved)
        )
        for field in (field for field in own | saved if field not in self._optional):
            if field not in saved:
                raise ValueError(f"state's order is missing the field {field!r}")
            if field not in own:
                raise ValueError(f"state's order has the unknown field {show(field)}")
            if field not in but and saved[field] != own[field]:
                raise another_order(field, saved[field], own[field], hint)


def another_order(field: str, theirs: Any, ours: Any, hint: str = "") -> ValueError:
    """It names the first item that differs in lists, whose brief forms could print alike."""
    if isinstance(theirs, list) and isinstance(ours, list) and len(theirs) == len(ours):
        for at, (their_item, our_item) in enumerate(zip(theirs, ours, strict=True)):
            if their_item != our_item:
                return another_order(f"{field}[{at}]", their_item, our_item, hint)
    return ValueError(
        f"state belongs to another order: its {field} is {show(theirs)}, "
        f"but here it is {show(ours)}{hint}"
    )


def kinds_of(base: type[_Self]) -> dict[str, type[_Self]]:
    """Every subclass that sets a `kind`. Their package imports them all."""
    classes = [base]
    for cls in classes:
        classes += cls.__subclasses__()
    return {cls.kind: cls for cls in classes if "kind" in vars(cls)}


def digest(numbers: NDArray[Any]) -> str:
    """A fingerprint of 64-bit numbers."""
    return f"{_core.digest(numbers.view('uint64')):016x}"
