"""Which of a Trainer's classes does what."""

import transformers

# An override of a method that has been renamed would silently do nothing.
_PRIVATE = ("_prepare_for_training", "get_resumed_dataloader", "_get_num_items_in_batch")


def unexpected(what: str) -> str:
    return (
        f"transformers {transformers.__version__} is not as shardeck's Trainer expects: {what}. "
        "Install transformers 5.27"
    )


def check(cls: type) -> None:
    if not issubclass(cls, transformers.Trainer):
        raise TypeError(f"TrainerMixin needs a Trainer after it, got {cls.__bases__}")
    for name in _PRIVATE:
        if not hasattr(transformers.Trainer, name):
            raise TypeError(unexpected(f"its Trainer has no {name}"))


def definer(cls: type, name: str, *, after: type | None = None) -> type:
    """The first of a class's bases that defines a method."""
    bases = cls.__mro__[cls.__mro__.index(after) + 1 :] if after else cls.__mro__
    return next(base for base in bases if name in vars(base))


def owner(cls: type, mixin: type) -> str:
    """The class to blame for its batching."""
    beneath = cls.__mro__[cls.__mro__.index(mixin) + 1 :]
    base = next(base for base in beneath if issubclass(base, transformers.Trainer))
    return (cls if base.__module__.startswith("transformers.") else base).__name__
