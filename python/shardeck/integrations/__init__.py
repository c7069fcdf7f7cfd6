"""An adapter for each framework, which imports that framework."""

import importlib as _importlib
import types as _types


def __getattr__(name: str) -> _types.ModuleType:
    if name not in ("accelerate", "lightning", "megatron", "torchtitan", "transformers"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _importlib.import_module(f"{__name__}.{name}")
