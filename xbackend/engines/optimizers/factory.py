"""Builds the job's optimizer for the deepspeed and mesh engines. megatron-core builds its own."""

from collections.abc import Mapping

from torch import Tensor

from xbackend.engines.layout import RankLayout
from xbackend.engines.optimizers.adamw import AdamW
from xbackend.engines.optimizers.groups import classify_weights
from xbackend.engines.optimizers.unsharded import UnshardedOptimizer
from xbackend.family import ShardingPlan
from xbackend.job.optimizer import reason_for_unsharded_state
from xbackend.job.schema import Job


def make_optimizer(
    job: Job, weights: Mapping[str, Tensor], *, layout: RankLayout, plan: ShardingPlan
) -> AdamW | UnshardedOptimizer:
    """Return an AdamW, whose state can be sharded, or else an UnshardedOptimizer.

    The latter is needed if `optimizer.name` is not "adamw", or if the job keeps no fp32 master weights. `weights` has
    the tensors to update, under the same names as in `layout.tensors`.
    """
    if reason_for_unsharded_state(job):
        return UnshardedOptimizer(weights, job, classify_weights(layout, plan))

    dimensions = [len(layout.tensors[name].shape) for name in weights]
    return AdamW(list(weights.values()), dimensions, job.optimizer)
