"""DeepSpeed's config, made from the job alone."""

from typing import Any

from xbackend.backend import Backend
from xbackend.engines.deepspeed.footprint import BUCKET_ELEMENTS
from xbackend.job.optimizer import reason_for_unsharded_state
from xbackend.job.schema import Job

_MOST_PERSISTENT_ELEMENTS = 100_000


def deepspeed_config(job: Job, backend: Backend) -> dict[str, Any]:
    # Told of half precision, DeepSpeed would put masters of its own between the weights and a whole optimizer.
    precision = None if reason_for_unsharded_state(job) else job.train.precision
    return {
        "train_micro_batch_size_per_gpu": job.train.micro_batch_size,
        "gradient_accumulation_steps": job.micro_batches,
        # The engine clips and scales the loss, by the rule that all engines share.
        "gradient_clipping": 0.0,
        "fp16": {"enabled": precision == "fp16", "loss_scale": 1},
        "bf16": {"enabled": precision == "bf16"},
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        "zero_optimization": _zero(job, backend),
        # torch's AdamW also when offloading, since DeepSpeed's own would have to be compiled.
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "pipeline": {"use_reentrant": False},
        "timers": {"throughput": {"enabled": False}},
    }


def _zero(job: Job, backend: Backend) -> dict[str, Any]:
    parallel, memory = job.parallel, job.memory
    bucket = parallel.bucket_elements or backend.bucket_elements or BUCKET_ELEMENTS
    host = {"device": "cpu", "pin_memory": backend.device.type != "cpu"}
    overlap = parallel.zero > 1 if parallel.overlap_grad_reduce is None else parallel.overlap_grad_reduce
    return {
        "stage": parallel.zero,
        "offload_optimizer": host if memory.offload_optimizer else None,
        "offload_param": host if memory.offload_parameters else None,
        "overlap_comm": overlap and parallel.pp == 1,
        "reduce_bucket_size": bucket,
        "allgather_bucket_size": bucket + bucket % 2,
        "sub_group_size": 4 * bucket,
        "stage3_prefetch_bucket_size": bucket,
        "stage3_param_persistence_threshold": min(bucket // 100, _MOST_PERSISTENT_ELEMENTS),
        # By default a model of up to half a billion parameters stays gathered, whole, until its backward pass.
        "stage3_max_reuse_distance": 0,
    }
