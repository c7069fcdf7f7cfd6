"""The public names and signatures of the shardeck that is installed. Prints them as JSON."""

import importlib
import inspect
import json

CORE = ["shardeck"]
INTEGRATIONS = [f"shardeck.integrations.{n}" for n in ("accelerate", "lightning", "transformers")]
PROTOCOLS = ("__iter__", "__len__", "__getitem__", "__contains__", "__reversed__", "__array__")


def exported(modules):
    for module in map(importlib.import_module, modules):
        yield from ((f"{module.__name__}.{n}", getattr(module, n)) for n in module.__all__)


def members(cls):
    """The public members that shardeck's own classes give `cls`."""
    ours = (base for base in reversed(cls.__mro__) if base.__module__.startswith("shardeck"))
    found = {name: member for base in ours for name, member in vars(base).items()}
    return {name: m for name, m in sorted(found.items()) if name[0] != "_" or name in PROTOCOLS}


def parameters(function):
    """Each one as it would be written, with a leading `*` for one that is given by name only."""
    return [
        ("*, " if p.kind is p.KEYWORD_ONLY else "") + str(p.replace(annotation=p.empty))
        for p in inspect.signature(function).parameters.values()
        if p.name != "self"
    ]


def surface(modules):
    """For each name: its parameters, or a word for what it is."""
    for name, item in exported(modules):
        yield name, parameters(item) if callable(item) else "value"
        for member, value in members(item).items() if inspect.isclass(item) else ():
            if member in PROTOCOLS:
                yield f"{name}.{member}", "protocol"
            elif isinstance(value, property):
                yield f"{name}.{member}", "settable" if value.fset else "value"
            else:
                value = getattr(item, member)
                yield f"{name}.{member}", parameters(value) if callable(value) else "value"


if __name__ == "__main__":
    lines = (f" {json.dumps(k)}: {json.dumps(v)}" for k, v in surface(CORE + INTEGRATIONS))
    print("{\n" + ",\n".join(lines) + "\n}")
