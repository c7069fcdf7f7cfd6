"""What can be read from a Trainer's model, without running it."""

import inspect
from typing import Any

from transformers import PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.trainer_utils import unwrap_peft_model

CAUSAL = frozenset(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())
# The kinds of layer in which one token reaches another only through the usual mask, or not at all.
_MASKED = {"full_attention", "sliding_attention", "chunked_attention", "mlp", "moe"}


class Model:
    def __init__(self, trainer: Any) -> None:
        self.module = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
        #: transformers' own models in it, the outermost first. A wrapper is not one.
        self.stock = [each for each in self.module.modules() if isinstance(each, PreTrainedModel)]
        self.name = type(unwrap_peft_model(self.module)).__name__
        self._parameters = inspect.signature(unwrap_peft_model(self.module).forward).parameters

    @property
    def is_causal(self) -> bool:
        """Whether it is, extends or wraps one of transformers' models of the next token."""
        return any(base.__name__ in CAUSAL for m in self.stock[:1] for base in type(m).__mro__)

    @property
    def has_flash_attention(self) -> bool:
        # Kernels from the hub are known by their names too.
        names = (getattr(each.config, "_attn_implementation", "") for each in self.stock)
        return any("flash" in str(name) for name in names)

    @property
    def has_other_layers(self) -> bool:
        """Whether it mixes tokens in another way too, as convolutions and recurrent layers do."""
        configs = (each.config.get_text_config(decoder=True) for each in self.stock[:1])
        return any(set(getattr(each, "layer_types", None) or ()) - _MASKED for each in configs)

    @property
    def reads_positions(self) -> bool:
        return any("position_ids" in inspect.signature(m.forward).parameters for m in self.stock)

    @property
    def keeps_a_cache(self) -> bool:
        """The Trainer turns it off only in the outermost config, and only by default."""
        return any(getattr(each.config, "use_cache", False) for each in self.stock)

    def takes(self, name: str) -> bool:
        kinds = (parameter.kind for parameter in self._parameters.values())
        return name in self._parameters or inspect.Parameter.VAR_KEYWORD in kinds

    def requires(self, name: str) -> bool:
        parameter = self._parameters.get(name)
        return parameter is not None and parameter.default is parameter.empty
