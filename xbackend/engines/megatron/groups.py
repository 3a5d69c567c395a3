"""Creating megatron-core's process groups."""

from dataclasses import dataclass

from megatron.core import parallel_state
from torch.distributed import ProcessGroup

from xbackend.backend import Backend
from xbackend.job.schema import Parallel


@dataclass(frozen=True)
class ProcessGroups:
    """This rank's tensor-, pipeline-, context-, data- and expert-parallel groups."""

    tp: ProcessGroup
    pp: ProcessGroup
    cp: ProcessGroup
    dp: ProcessGroup
    ep: ProcessGroup
    #: The ranks that have the same experts.
    expert_dp: ProcessGroup


def make_process_groups(parallel: Parallel, backend: Backend) -> ProcessGroups:
    """Initialise megatron-core's global parallel state, and return this rank's groups. Every rank must call this."""
    is_interleaved = parallel.virtual_stages > 1
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=parallel.tp,
        pipeline_model_parallel_size=parallel.pp,
        virtual_pipeline_model_parallel_size=parallel.virtual_stages if is_interleaved else None,
        context_parallel_size=parallel.cp,
        expert_model_parallel_size=parallel.ep,
        # Tensor-parallel ranks split the experts' tokens and not their matrices, and so count as their replicas.
        expert_tensor_parallel_size=1,
        distributed_timeout_minutes=backend.group_timeout.total_seconds() / 60,
        create_gloo_process_groups=False,
    )
    return ProcessGroups(
        tp=parallel_state.get_tensor_model_parallel_group(),
        pp=parallel_state.get_pipeline_model_parallel_group(),
        cp=parallel_state.get_context_parallel_group(),
        dp=parallel_state.get_data_parallel_group(),
        ep=parallel_state.get_expert_model_parallel_group(),
        expert_dp=parallel_state.get_expert_data_parallel_group(),
    )
