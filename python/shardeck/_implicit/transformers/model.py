"""What can be read from a Trainer's model and data, without running them."""

import inspect
import sys
from typing import Any

from shardeck._sources import SequenceSource

ACCEPT = "or give Sequences isolate_documents=False to accept that"
# The kinds of layer in which one token reaches another only through the usual mask, or not at all.
_MASKED = {"full_attention", "sliding_attention", "chunked_attention", "mlp", "moe"}


def has_documents(sequences: SequenceSource) -> bool:
    """Whether there are any to keep apart. Bare tokens have no boundaries but their files'."""
    contents = sequences.contents
    is_marked = contents.eos is not None or contents.bos is not None
    return bool(sequences.isolation and (contents.indexed or is_marked))


class Model:
    def __init__(self, trainer: Any) -> None:
        host = sys.modules["transformers.trainer"]
        self.module = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
        #: transformers' own models in it, the outermost first. A wrapper is not one.
        self.stock = [m for m in self.module.modules() if isinstance(m, host.PreTrainedModel)]
        self._inner = host.unwrap_peft_model(self.module)
        self.name = type(self._inner).__name__
        self._parameters = inspect.signature(self._inner.forward).parameters
        known = host.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
        bases = {base.__name__ for each in self.stock[:1] for base in type(each).__mro__}
        #: Whether it is, extends or wraps one of transformers' models of the next token.
        self.is_causal = not bases.isdisjoint(known)
        #: Whether the Trainer, which goes by a class's name, can tell that.
        self.is_known_causal = self.name in known
        #: Whether a batch's `shift_labels` are its targets. A masked model's are not.
        self.means_shift_labels = self.is_causal or not self.stock
        configs = [each.config for each in self.stock]
        # Kernels from the hub are known by their names too.
        kernels = (str(getattr(each, "_attn_implementation", "")) for each in configs)
        self.has_flash_attention = any("flash" in name for name in kernels)
        # The Trainer turns it off only in the outermost config, and only by default.
        self.keeps_a_cache = any(getattr(each, "use_cache", False) for each in configs)

    @property
    def is_stock_text_model(self) -> bool:
        is_stock = type(self._inner).forward.__module__.startswith("transformers.")
        return is_stock and not self.stock[0].config.sub_configs

    @property
    def has_other_layers(self) -> bool:
        """Whether it mixes tokens in another way too, as convolutions and recurrent layers do."""
        configs = (each.config.get_text_config(decoder=True) for each in self.stock[:1])
        return any(set(getattr(each, "layer_types", None) or ()) - _MASKED for each in configs)

    def seems_to_mix(self, varlen: bool) -> bool:
        """Whether one document would reach another, in spite of the batch's boundaries."""
        if self.has_other_layers:
            return not varlen  # transformers refuses boundaries that a kernel cannot follow.
        signatures = (inspect.signature(each.forward) for each in self.stock)
        return all("position_ids" not in each.parameters for each in signatures)

    @property
    def mixing(self) -> str:
        cure = "use varlen=True with its GPU kernels" if self.has_other_layers else "use another"
        return (
            f"the model {self.name} does not keep documents apart by position_ids, so each would "
            f"depend on those before it in its row: {cure}, {ACCEPT}"
        )

    def takes(self, name: str) -> bool:
        kinds = (parameter.kind for parameter in self._parameters.values())
        return name in self._parameters or inspect.Parameter.VAR_KEYWORD in kinds

    def requires(self, name: str) -> bool:
        parameter = self._parameters.get(name)
        return parameter is not None and parameter.default is parameter.empty
