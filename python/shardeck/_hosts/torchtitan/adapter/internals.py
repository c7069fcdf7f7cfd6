"""What the loader relies on in torchtitan, checked once."""

import dataclasses
import importlib

from shardeck._hosts.internals import difference, version_of

_BUILD = "dp_world_size dp_rank tokenizer max_context_length num_tokens_per_microbatch"
_EXPECTED = {
    "components.data.loader:BaseDataLoader.close": "",
    "components.data.dataset:TextSequence": "",
    "components.data.types:DatasetBuildContext": "",
    "components.data.collators:TextCollator.__call__": (
        "TokenizedTrainingMicrobatch input_ids labels positions padding_mask"
    ),
    "components.checkpointer.dcp:CheckpointManager._load_checkpoint": "dcp load",
    "components.validator:Validator.__init__": "repeat",
    # A loader that the validator kept would go on to other samples at each validation.
    "components.validator:Validator.validate": f"build {_BUILD}",
    "trainer:Trainer.__init__": f"DATALOADER {_BUILD}",
}
_INHERITED_FIELDS = {"max_num_documents", "num_mtp_layers"}


def unexpected(what: str) -> str:
    return (
        f"{version_of('torchtitan')} is not as shardeck's DataLoader expects: {what}. "
        "Install torchtitan 0.4.0"
    )


def check() -> None:
    importlib.import_module("torchtitan")
    if what := difference("torchtitan", _EXPECTED) or _difference_in_fields():
        raise ImportError(unexpected(what))


def _difference_in_fields() -> str | None:
    """The Config would inherit a new field, and then ignore it."""
    base = importlib.import_module("torchtitan.components.data.loader").BaseDataLoader
    names = {field.name for field in dataclasses.fields(base.Config)}
    if names == _INHERITED_FIELDS:
        return None
    return f"its BaseDataLoader.Config has the fields {sorted(names)}"
