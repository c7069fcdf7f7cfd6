"""What the mixin relies on in transformers, checked once.

An override of a method that has been renamed would silently do nothing.
"""

import functools
import inspect
from collections.abc import Iterable

import transformers

from shardeck._hosts.internals import codes_in

#: Methods that the Trainer must both have and call.
_METHODS = (
    *("get_train_dataloader", "get_resumed_dataloader", "get_eval_dataloader"),
    *("get_test_dataloader", "_get_train_sampler", "_get_eval_sampler", "_prepare_for_training"),
    *("evaluation_loop", "_get_num_items_in_batch", "get_tp_size", "get_cp_size", "get_sp_size"),
    *("set_initial_training_values", "prediction_step"),
)
_ATTRIBUTES = ("gather_function", "_train_batch_size", "stateful_callbacks")


def unexpected(what: str) -> str:
    return (
        f"transformers {transformers.__version__} is not as shardeck's Trainer expects: {what}. "
        "Install transformers 5.27, or use the stock Trainer and return a "
        "shardeck.DistributedSampler from its _get_train_sampler"
    )


def stock_trainer(cls: type) -> type | None:
    """transformers' own Trainer among a class's bases."""
    roots = (base for base in reversed(cls.__mro__) if base.__module__.startswith("transformers."))
    return next((base for base in roots if base.__name__ == "Trainer"), None)


def definer(classes: Iterable[type], name: str) -> type:
    """The first of the classes that defines a method."""
    return next(cls for cls in classes if name in vars(cls))


@functools.cache
def check(trainer: type) -> None:
    functions = filter(inspect.isfunction, vars(trainer).values())
    codes = (code for each in functions for code in codes_in(inspect.unwrap(each).__code__))
    used = {name for code in codes for name in code.co_names}
    missing = [name for name in _METHODS if not hasattr(trainer, name)]
    missing += [name for name in (*_METHODS, *_ATTRIBUTES) if name not in used]
    if missing:
        raise TypeError(unexpected(f"its Trainer does not use {missing[0]}"))
