"""Adapting a pipeline stage to the model interface of megatron-core's schedules."""

from megatron.core.enums import ModelType
from torch import Tensor, nn

from xbackend.engines.megatron.compat import MegatronConfig
from xbackend.engines.stage import Stage


class ModelChunk(nn.Module):
    """A stage with the attributes that megatron-core reads from a model. An interleaved rank has several chunks.

    `tied_weight` is the rank's copy of an embedding that the first and the last stage share, if there is one.
    """

    model_type = ModelType.encoder_or_decoder

    def __init__(self, config: MegatronConfig, stage: Stage, tied_weight: Tensor | None) -> None:
        super().__init__()
        self.config = config
        self.stage = stage
        self.pre_process = stage.is_first
        self.post_process = stage.is_last
        self._received: Tensor | None = None

        # megatron-core waits for a gathered weight only when its own module is called, but layers such as Mamba's
        # read a submodule's weight directly. So each unit owns its weights too, and waits for all of them.
        for unit in stage.units:
            for index, weight in enumerate(list(unit.parameters())):
                unit.register_parameter(f"weight_{index}", weight)

        if not stage.is_first and not stage.is_last:
            tied_weight = None
        self.share_embeddings_and_output_weights = tied_weight is not None
        # The weight is kept in a closure, because an attribute would register it with this module a second time.
        self.shared_embedding_or_output_weight = lambda: tied_weight
        if tied_weight is not None:
            # This mark gives the weight a bucket of its own. Both stages then shard it alike over data parallelism,
            # which they must before their gradients are added.
            vars(tied_weight)["shared_embedding"] = True

    def set_input_tensor(self, tensors: list[Tensor | None]) -> None:
        """Take what the schedule has received from the previous stage, for the next call."""
        (self._received,) = tensors

    def forward(self) -> Tensor:
        received = self._received
        self._received = None
        output: Tensor = self.stage(received)
        return output
