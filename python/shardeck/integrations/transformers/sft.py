"""`Sequences` under TRL's `SFTTrainer`, which takes only a `datasets.Dataset`, and prepares it.

TRL is never imported here: a class that extends its trainer has loaded it.
"""

import inspect
import sys
from collections.abc import Iterator
from typing import Any

from shardeck._sources import SequenceSource, sequences_in

_MASK_OPTIONS = ("assistant_only_loss", "completion_only_loss")
_PACK = 'pass packing="whole" to Sequences'


def _trl(name: str) -> Any:
    return getattr(sys.modules.get("trl.trainer.sft_trainer"), name, ())


def is_sft(trainer: Any) -> bool:
    return isinstance(trainer, _trl("SFTTrainer"))


def is_default_collator(collator: Any) -> bool:
    """By its exact type, since a subclass may do more than pad and stack."""
    return type(collator) is _trl("DataCollatorForLanguageModeling")


def left_alone(trainer: Any, dataset: Any) -> list[SequenceSource]:
    """Those that TRL must not prepare. Under any other trainer there are none."""
    is_trls = isinstance(dataset, (_trl("Dataset"), _trl("IterableDataset")))
    return sequences_in(dataset) if is_sft(trainer) and not is_trls else []


class StandIn:
    """Passes for a `datasets.Dataset`. It has no table, so any attempt to change it raises."""

    column_names, cache_files = ("input_ids", "labels"), ()

    def __init__(self, dataset: Any, config: Any) -> None:
        self.dataset, self._config = dataset, config
        self._is_assistant_only = getattr(config, "assistant_only_loss", False)
        # TRL would ask for messages and a chat template, to make the masks that the corpus has.
        if self._is_assistant_only:
            config.assistant_only_loss = False

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        return self.dataset[index]

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        return repr(self.dataset)

    def leave(self) -> Any:
        if self._is_assistant_only:
            self._config.assistant_only_loss = True
        return self.dataset


def initialize(trainer: Any, init: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Calls the constructor under the mixin, with a stand-in if TRL would refuse the dataset."""
    names = []
    if is_sft(trainer):
        own = inspect.getfullargspec(inspect.unwrap(init))
        names = own.args[1:]
        if own.varargs and "train_dataset" not in own.args:  # It passes the others on.
            names += inspect.signature(_trl("SFTTrainer")).parameters
    given = dict(zip(names, args, strict=False)) | kwargs
    if not (found := left_alone(trainer, given.get("train_dataset"))):
        init(*args, **kwargs)
        return
    dataset, values = given["train_dataset"], (*args, *kwargs.values())
    config = next((each for each in values if isinstance(each, _trl("SFTConfig"))), None)
    if given.get("formatting_func") is not None:
        _refuse("formatting_func", "format the text before you tokenize it")
    if config is not None:
        _check_config(config, found)
    stand_in = type("Sequences", (StandIn, _trl("Dataset")), {})(dataset, config)
    if "train_dataset" in kwargs:
        kwargs = kwargs | {"train_dataset": stand_in}
    else:
        at = list(given).index("train_dataset")
        args = (*args[:at], stand_in, *args[at + 1 :])
    try:
        init(*args, **kwargs)
    finally:
        stand_in.leave()
    if trainer.train_dataset is stand_in:  # with skip_prepare_dataset
        trainer.train_dataset = dataset


def check_options(config: Any, found: list[SequenceSource], *, is_training: bool) -> None:
    """Those that apply to evaluation too."""
    option = next((name for name in _MASK_OPTIONS if getattr(config, name)), None)
    bare = next((each for each in found if not each.has_loss_masks), None)
    if option and bare is not None:
        raise ValueError(
            f"{option}=True needs loss masks, but there are none in {bare.contents}, so "
            "every token would be a target: give the corpus loss_masks, or leave the option out. "
            "The masks that a corpus has apply without it"
        )
    if config.eval_packing and not is_training and not all(each.packing for each in found):
        _refuse("eval_packing=True", _PACK)


def _refuse(option: str, cure: str) -> None:
    raise ValueError(f"{option} does nothing to Sequences: leave it out, and {cure}")


def _check_config(config: Any, found: list[SequenceSource]) -> None:
    longest = max(each.seq_len for each in found)
    if config.packing:
        _refuse("packing=True", _PACK)
    if config.padding_free and not all(each.varlen for each in found):
        _refuse("padding_free=True", "pass varlen=True to Sequences")
    if config.shuffle_dataset:
        _refuse("shuffle_dataset=True", "let the sampler shuffle")
    # The default cannot be told from a choice, and must not limit seq_len.
    is_chosen = config.max_length not in (None, _trl("SFTConfig").max_length)
    if is_chosen and config.max_length < longest:
        _refuse(f"max_length={config.max_length}", f"lower their seq_len, which is {longest:,}")
    check_options(config, found, is_training=True)
    multiple = config.pad_to_multiple_of
    if isinstance(multiple, int) and multiple and any(each.seq_len % multiple for each in found):
        _refuse(f"pad_to_multiple_of={multiple}", "make seq_len such a multiple")
    wants_all = config.completion_only_loss is False and not config.assistant_only_loss
    if wants_all and any(each.has_loss_masks for each in found):
        _refuse("completion_only_loss=False", "to train on every token, give no loss_masks")
