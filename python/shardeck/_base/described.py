"""What orders and batchings have in common: saved state describes them, and can rebuild them."""

import copy
import importlib
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from functools import cached_property
from types import MappingProxyType
from typing import Any, ClassVar, Protocol, TypeVar

from shardeck._base.checks import show
from shardeck._base.json_text import to_json

_Self = TypeVar("_Self", bound="Described")


class Inputs(Protocol):
    """What a description does not hold, such as arrays. The command supplies its flags."""

    def get(self, name: str, default: Any = None) -> Any: ...

    def need(self, name: str, why: str) -> Any: ...

    def of_source(self, name: str) -> "Inputs":
        """The inputs of the order that is a mixture's source of this name, or number."""


class _NoInputs:
    def get(self, name: str, default: Any = None) -> Any:
        return default

    def need(self, name: str, why: str) -> Any:
        raise ValueError(f"{why}, and ask the shardeck command")

    def of_source(self, name: str) -> Inputs:
        return self


NO_INPUTS: Inputs = _NoInputs()


def not_held(what: str) -> str:
    """Why an array is needed, for `Inputs.need`."""
    return f"this order needs {what}, which a state does not hold; save them with numpy.save"


class Described(ABC):
    """Parameters that never change, which saved state can recognise."""

    #: Names the class in a description. Setting it is all that registers the class.
    kind: ClassVar[str]
    #: The arrays that a description only fingerprints, each with a few words of help.
    arrays: ClassVar[Mapping[str, str]] = MappingProxyType({})
    #: Attributes that are rebuilt on demand, and so are neither pickled nor copied.
    _caches: tuple[str, ...] = ("json", "_latest")

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """Everything that decides the values, as JSON data. It is part of the state format."""

    @cached_property
    def json(self) -> str:
        return to_json(self.describe())

    def replace(self: _Self, **changes: Any) -> _Self:
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in self._caches}

    def check_same(self, saved: dict[str, Any], but: Collection[str] = (), hint: str = "") -> None:
        """Raises for the first field, other than those in `but`, in which `saved` differs."""
        own = self.describe()
        for field in {**own, **saved}:
            if field not in saved:
                raise ValueError(f"state's order is missing the field {field!r}")
            if field not in own:
                raise ValueError(f"state's order has the unknown field {show(field)}")
            if field not in but and saved[field] != own[field]:
                name, theirs, ours = _first_difference(field, saved[field], own[field])
                raise ValueError(
                    f"state belongs to another order: its {name} is {show(theirs)}, "
                    f"but here it is {show(ours)}{hint}"
                )


def _first_difference(name: str, theirs: Any, ours: Any) -> tuple[str, Any, Any]:
    """Looks inside lists, whose brief forms could otherwise print alike."""
    if isinstance(theirs, list) and isinstance(ours, list) and len(theirs) == len(ours):
        for at, (their_item, our_item) in enumerate(zip(theirs, ours, strict=True)):
            if their_item != our_item:
                return _first_difference(f"{name}[{at}]", their_item, our_item)
    return name, theirs, ours


def kinds_of(base: type[_Self]) -> dict[str, type[_Self]]:
    """Every subclass that sets a `kind`, from all the files beside `base`'s."""
    package = importlib.import_module(base.__module__.rpartition(".")[0])
    for module in pkgutil.iter_modules(package.__path__):
        importlib.import_module(f"{package.__name__}.{module.name}")
    classes = [base]
    for cls in classes:
        classes += cls.__subclasses__()
    return {cls.kind: cls for cls in classes if "kind" in vars(cls)}
