"""Translates a job into the JSON config that the deepspeed engine passes to `deepspeed.initialize`."""

from typing import Any

from xbackend.backend import Backend
from xbackend.engines.deepspeed.footprint import DEFAULT_BUCKET_ELEMENTS
from xbackend.job.optimizer import reason_for_unsharded_state
from xbackend.job.schema import Job

#: The contents of a DeepSpeed JSON config, or of one section of it.
DeepSpeedConfig = dict[str, Any]

#: ZeRO 3 keeps small parameters gathered: those of up to a hundredth of a bucket, and never more than this.
_MAX_PERSISTENT_ELEMENTS = 100_000
#: ZeRO 3 updates this many buckets' worth of elements at a time.
_BUCKETS_PER_SUB_GROUP = 4


def build_deepspeed_config(job: Job, backend: Backend) -> DeepSpeedConfig:
    """Return the config for `deepspeed.initialize`."""
    # Any optimizer but AdamW with fp32 masters manages its own precision. None disables DeepSpeed's fp16 and bf16
    # modes for it, which would add another set of master weights.
    precision = None if reason_for_unsharded_state(job) else job.train.precision
    return {
        "train_micro_batch_size_per_gpu": job.train.micro_batch_size,
        "gradient_accumulation_steps": job.micro_batches,
        # Clipping and loss scaling are off here, because they follow one rule under all engines.
        "gradient_clipping": 0.0,
        "fp16": {"enabled": precision == "fp16", "loss_scale": 1},
        "bf16": {"enabled": precision == "bf16"},
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        "zero_optimization": _build_zero_config(job, backend),
        # torch's AdamW is used even when offloading, because DeepSpeed's own would have to be compiled.
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "pipeline": {"use_reentrant": False},
        "timers": {"throughput": {"enabled": False}},
    }


def _build_zero_config(job: Job, backend: Backend) -> DeepSpeedConfig:
    """Return the `zero_optimization` section. The bucket size is the job's, else the backend's, else the default."""
    parallel = job.parallel
    bucket_elements = parallel.bucket_elements or backend.bucket_elements or DEFAULT_BUCKET_ELEMENTS
    offload_to_host = {"device": "cpu", "pin_memory": not backend.computes_on_host}

    overlap = parallel.overlap_grad_reduce
    if overlap is None:
        overlap = parallel.zero > 1

    return {
        "stage": parallel.zero,
        "offload_optimizer": offload_to_host if job.memory.offload_optimizer else None,
        "offload_param": offload_to_host if job.memory.offload_parameters else None,
        "overlap_comm": overlap and parallel.pp == 1,
        "reduce_bucket_size": bucket_elements,
        # DeepSpeed requires this size to be even.
        "allgather_bucket_size": bucket_elements + bucket_elements % 2,
        "sub_group_size": _BUCKETS_PER_SUB_GROUP * bucket_elements,
        "stage3_prefetch_bucket_size": bucket_elements,
        "stage3_param_persistence_threshold": min(bucket_elements // 100, _MAX_PERSISTENT_ELEMENTS),
        # By default, a model of up to half a billion parameters would stay gathered until its backward pass.
        "stage3_max_reuse_distance": 0,
    }
