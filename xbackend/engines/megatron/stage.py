"""A stage as a model that megatron-core's pipeline schedules can drive."""

from typing import Any

from megatron.core.enums import ModelType
from torch import Tensor, nn

from xbackend.engines.stage import Stage


class Chunk(nn.Module):
    model_type = ModelType.encoder_or_decoder

    def __init__(self, config: Any, stage: Stage, tied_across_stages: nn.Parameter | None) -> None:
        super().__init__()
        self.config, self.stage = config, stage
        self.pre_process, self.post_process = stage.is_first, stage.is_last
        tied = tied_across_stages if stage.is_first or stage.is_last else None
        self.share_embeddings_and_output_weights = tied is not None
        # A function, since an attribute would register the parameter with this module too.
        self.shared_embedding_or_output_weight = lambda: tied
        if tied is not None:
            # Gives both copies a bucket of their own, so that both stages shard it alike over data parallelism
            # before their gradients are added.
            vars(tied)["shared_embedding"] = True
        self._input: Tensor | None = None

    def set_input_tensor(self, tensors: list[Tensor | None]) -> None:
        (self._input,) = tensors

    def forward(self) -> Tensor:
        received, self._input = self._input, None
        output: Tensor = self.stage(received)
        return output
