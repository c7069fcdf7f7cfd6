"""megatron-core's own GPTDataset, on a CPU. The benchmarks use it too."""

import warnings
from types import SimpleNamespace
from unittest import mock

# Its import calls torch.jit.script, which torch no longer has.
with warnings.catch_warnings(), mock.patch("torch.jit.script", lambda f: f, create=True):
    warnings.simplefilter("ignore")  # of the GPU libraries that it does not find
    from megatron.core.datasets import gpt_dataset, indexed_dataset
    from megatron.core.datasets.blended_megatron_dataset_builder import (
        BlendedMegatronDatasetBuilder,
    )

__all__ = ["gpt_dataset", "gpt_datasets", "indexed_dataset"]


def gpt_datasets(prefix, seq_len, cache, *, eod=0, isolate=True, split="100,0,0"):
    """One epoch of its training, validation and test sets."""
    config = gpt_dataset.GPTDatasetConfig(
        random_seed=0,
        sequence_length=seq_len,
        blend=([str(prefix)], None),
        split=split,
        path_to_cache=str(cache),
        tokenizer=SimpleNamespace(vocab_size=2**16, eod=eod, eos=eod, unique_identifiers={}),
        reset_position_ids=isolate,
        eod_mask_loss=isolate,
        reset_attention_mask=False,
        create_attention_mask=False,
    )
    builder = BlendedMegatronDatasetBuilder(
        gpt_dataset.GPTDataset, [None] * 3, lambda: True, config
    )
    return builder.build()
