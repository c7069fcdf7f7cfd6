"""Whether Megatron's flags suit the documents and the targets of some `Sequences`."""

from collections.abc import Sequence

from shardeck._sources import SequenceSource
from shardeck.integrations.megatron.masks import Masks

_MASKING = "--dataloader-inter-document-masking"
_PACKED = "packed Sequences", "a packed document may lack, or hold after each turn"
_REST = "Sequences with after=", "the pieces of a rest lack"


def check_boundaries(name: str, found: Sequence[SequenceSource], masks: Masks) -> None:
    """Only one flag takes the documents from the items' own positions."""
    if masks.inter_document_masking:
        if not all(each.isolation for each in found):
            raise ValueError(
                f"{_MASKING} needs the documents' boundaries, but the {name} data has Sequences "
                'with isolate_documents=False: pass "positions"'
            )
        return
    unmarked = [each for each in found if each.pad_token is not None or each.is_rest]
    if not unmarked:
        return
    kind, fault = _PACKED if any(each.pad_token is not None for each in unmarked) else _REST
    if masks.reset_position_ids or masks.reset_attention_mask:
        raise ValueError(
            f"the {name} data has {kind}, but --reset-position-ids and --reset-attention-mask find "
            f"documents only by the end token, which {fault}: pass {_MASKING} in their place"
        )
    if any(each.isolation for each in unmarked):
        raise ValueError(
            f"the {name} data has {kind}, but Megatron is not given their boundaries, so the "
            f"documents of a row would attend to each other: pass {_MASKING}. If that is meant, "
            "give the Sequences isolate_documents=False"
        )


def check_even_targets(found: Sequence[SequenceSource]) -> None:
    """For a run that takes the mean of its micro-batches' mean losses.

    The flag cannot be set for the user: Megatron has already scaled its gradient buffers by it.
    """
    if any(each.pad_token is not None or each.has_loss_masks for each in found):
        raise ValueError(
            "the training data has packed rows or loss masks, so its micro-batches differ in their "
            "numbers of targets, and yet Megatron would give each the same weight: pass "
            "--calculate-per-token-loss, which gives each target the same weight"
        )
