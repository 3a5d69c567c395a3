"""Running a pipeline stage under DeepSpeed's pipeline engine."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from deepspeed.pipe import PipelineModule
from torch import Tensor, nn

from xbackend.engines.deepspeed import compat
from xbackend.engines.stage import Stage
from xbackend.job.schema import Job


def build_pipeline_module(job: Job, stage: Stage, stage_index: int) -> Any:
    """Return a PipelineModule with one layer for each stage, of which this rank's is `stage`.

    The units have been partitioned already. DeepSpeed's own partition would count only the trained parameters.
    """
    layers: list[nn.Module] = [nn.Identity() for _ in range(job.parallel.pp)]
    layers[stage_index] = stage

    def scale_loss(loss: Tensor, labels: Tensor) -> Tensor:
        # The stage has normalised the loss already, so this undoes DeepSpeed's division by the micro-batches.
        return loss * job.micro_batches

    return PipelineModule(layers, job.parallel.pp, loss_fn=scale_loss, partition_method="uniform")


class Pipeline:
    """Runs a pipeline engine's schedules. The engine is patched, so that the optimizer's step is a separate call."""

    def __init__(self, engine: compat.LibraryEngine, sum_tied_gradients: Callable[[], None]) -> None:
        compat.patch_pipeline_engine(engine, sum_tied_gradients)
        self._engine = engine
        self._packed_elements = 0

        # The stages read their own queues, so DeepSpeed gets empty inputs and labels.
        empty = torch.zeros(0, device=engine.device)
        self._empty_batches = itertools.repeat((empty, empty))

    def run(self, micro_batches: int, packed_elements: int, *, training: bool) -> None:
        """Run the queued micro-batches. `packed_elements` is the size of the tensor that crosses between stages."""
        if packed_elements != self._packed_elements:
            self._engine.reset_activation_shape()
            self._packed_elements = packed_elements

        if training:
            self._engine.train_batch(self._empty_batches)
        else:
            self._engine.eval_batch(
                self._empty_batches, compute_loss=False, reduce_output=None, num_micro_batches=micro_batches
            )

    def step(self) -> None:
        """Step the optimizer, and clear the gradients."""
        compat.step_pipeline_optimizer(self._engine)
