"""Llama, Mistral, Qwen2 and Qwen3: the general family with traits that are known, so that nothing is probed."""

from xbackend.family import Initial
from xbackend.spec.family import Config

from ..causal.family import CausalFamily
from ..causal.structure import Structure
from ..causal.traits import Traits

_STRUCTURE = Structure(
    blocks="model.layers", input_modules=("model.embed_tokens",), output_modules=("model.norm", "lm_head")
)


class LlamaFamily(CausalFamily):
    """The family of Llama, and of the models that have the same modules under the same names."""

    # These models have no soft cap, and torch's attention needs less memory than the eager one.
    plain_attention = "sdpa"
    # Every old key of these models is known, and an export derives each from the config.
    keeps_source_spelling = False

    def __init__(self, config: Config, precision: str) -> None:
        super().__init__(config, precision, Traits(structure=_STRUCTURE))

    def initial(self, name: str) -> Initial:
        """Return the initial distribution for the parameter `name`. Biases and the padding token's row start at 0.

        This is what transformers does, but a seed must give the same model under every release of it.
        """
        if name.endswith("norm.weight"):
            return Initial(mean=1.0)
        if name.endswith(".bias"):
            return Initial()
        if name == f"{self.embedding}.weight" and self.config.pad_token_id is not None:
            # A negative id counts from the end of the vocabulary.
            padding_row = self.config.pad_token_id % self.config.vocab_size
            return Initial(std=self.config.initializer_range, zero_row=padding_row)
        return Initial(std=self.config.initializer_range)
