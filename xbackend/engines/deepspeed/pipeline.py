"""A stage under DeepSpeed 0.20's pipeline engine."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from deepspeed.pipe import PipelineModule
from deepspeed.runtime.pipe import schedule
from torch import nn

from xbackend.engines.stage import Stage
from xbackend.job.schema import Job


def pipeline_module(job: Job, stage: Stage, index: int) -> Any:
    """One layer per stage, as the units are dealt out already. DeepSpeed would count only trained parameters."""
    layers = [stage if other == index else nn.Identity() for other in range(job.parallel.pp)]
    # DeepSpeed divides the loss by the micro-batches, and the stage has normalised it already.
    return PipelineModule(
        layers, job.parallel.pp, loss_fn=lambda loss, _: loss * job.micro_batches, partition_method="uniform"
    )


class Pipeline:
    """Runs DeepSpeed's schedules up to the optimizer's step, which waits until the gradients' norm is known."""

    def __init__(self, engine: Any, sum_tied_gradients: Callable[[], None]) -> None:
        self._engine, self._elements = engine, 0
        engine._INSTRUCTION_MAP = engine._INSTRUCTION_MAP | {
            schedule.OptimizerStep: lambda _: None,
            # Its own ties whole modules, and silently skips gradients that are accumulated in fp32 under ZeRO.
            schedule.ReduceTiedGrads: lambda _: sum_tied_gradients(),
        }
        # Stages read their own queues, so DeepSpeed gets neither inputs nor labels.
        self._no_data = itertools.repeat((torch.zeros(0, device=engine.device),) * 2)

    def run(self, micro_batches: int, elements: int, training: bool) -> None:
        if elements != self._elements:
            self._engine.reset_activation_shape()
            self._elements = elements
        if training:
            self._engine.train_batch(self._no_data)
        else:
            self._engine.eval_batch(
                self._no_data, compute_loss=False, reduce_output=None, num_micro_batches=micro_batches
            )

    def step(self) -> None:
        self._engine._exec_optimizer_step()
