"""megatron-core's process groups."""

from dataclasses import dataclass

from megatron.core import parallel_state
from torch.distributed import ProcessGroup

from xbackend.backend import Backend
from xbackend.job.schema import Parallel


@dataclass(frozen=True)
class Groups:
    tp: ProcessGroup
    pp: ProcessGroup
    cp: ProcessGroup
    dp: ProcessGroup


def make_groups(parallel: Parallel, backend: Backend) -> Groups:
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=parallel.tp,
        pipeline_model_parallel_size=parallel.pp,
        virtual_pipeline_model_parallel_size=parallel.virtual_stages if parallel.virtual_stages > 1 else None,
        context_parallel_size=parallel.cp,
        distributed_timeout_minutes=backend.group_timeout.total_seconds() / 60,
        create_gloo_process_groups=False,
    )
    return Groups(
        parallel_state.get_tensor_model_parallel_group(),
        parallel_state.get_pipeline_model_parallel_group(),
        parallel_state.get_context_parallel_group(),
        parallel_state.get_data_parallel_group(),
    )
