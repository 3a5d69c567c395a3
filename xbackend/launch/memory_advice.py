"""Ask the planner whether a job fits in device memory, and what to change after it has run out of memory.

The planner imports torch, which the process that supervises a run must not load. So the caller chooses where the
planner's functions run, by passing a `FunctionRunner`.
"""

from typing import Any, Protocol

from xbackend.errors import InputError, RunError
from xbackend.hardware.table import GIB, Hardware
from xbackend.job.file import JobFile
from xbackend.job.model import ResolvedModel
from xbackend.job.schema import Job
from xbackend.launch.fitting import find_target_hardware
from xbackend.spec.backend import BackendSpec

_ESTIMATE_FUNCTION = "xbackend.planner.planning:estimate_warnings"
_REMEDIES_FUNCTION = "xbackend.planner.recovery:out_of_memory_advice"

_USUAL_ADVICE = 'Try a lower train.micro_batch_size, memory.recompute = "full", a higher parallel.zero or more devices'


class FunctionRunner(Protocol):
    """Imports `function`, given as `module:name`, and returns `function(rank_info, *arguments)` from one process."""

    def __call__(self, function: str, *arguments: object) -> Any: ...


def find_memory_warnings(job: Job, model: ResolvedModel, hardware: Hardware | None, run: FunctionRunner) -> list[str]:
    """Return warnings if the job may not fit in device memory, or uses a precision that the device lacks.

    The job's devices and batch size must be filled in. If `hardware` is unknown (None), there are no warnings. If the
    planner fails, its error is returned as a warning, because that should not stop a run.
    """
    if hardware is None:
        return []
    if job.train.precision in hardware.tflops and _clearly_fits(job, model, hardware):
        return []
    try:
        warnings: list[str] = run(_ESTIMATE_FUNCTION, job, model, hardware)
    except InputError:
        raise
    except Exception as error:  # The planner runs the model's own code, which can raise anything.
        return [f"the job's memory could not be estimated: {_last_line(error)}"]
    return warnings


def find_out_of_memory_advice(
    file: JobFile, model: ResolvedModel, platform: BackendSpec, run: FunctionRunner
) -> list[str]:
    """Return lines that suggest how to use less memory. They are generic if the device is unknown to the planner."""
    try:
        hardware = find_target_hardware(file, platform)
        if hardware:
            advice: list[str] = run(_REMEDIES_FUNCTION, file, model, hardware)
            return advice
    except (InputError, RunError, RuntimeError, MemoryError) as error:
        return [f"{_USUAL_ADVICE}. The planner could not rank them: {_last_line(error)}"]
    return [
        f"{_USUAL_ADVICE}. `xb plan --hardware NAME` ranks them, and `xb plan --calibrate` measures this device for it."
    ]


def _last_line(error: BaseException) -> str:
    """Return the last line of an error's message. For a worker's traceback, that line has the cause."""
    return str(error).strip().rpartition("\n")[2]


def _clearly_fits(job: Job, model: ResolvedModel, hardware: Hardware) -> bool:
    """Return whether a crude upper bound on the job's memory is under half of the device's.

    The bound is several times what any family takes, with nothing sharded, fused or recomputed. It spares a small job
    the seconds that the planner needs.
    """
    sizes = model.sizes
    tokens = model.task.max_sample_tokens(job, sizes)

    # A standard block has about 12 * width**2 parameters. The factor 100 leaves a wide margin.
    # Each routed expert counts as a standard block more.
    experts = sizes.experts.count if sizes.experts else 0
    parameters = (100 + 12 * experts) * sizes.width**2 * sizes.layers + 2 * sizes.vocabulary * sizes.width
    # A parameter has a weight, a master weight, a gradient and two moments.
    state_bytes = 20 * parameters

    attention_bytes_per_token = tokens * sizes.width // 4
    block_bytes_per_token = (400 + 8 * experts) * sizes.width + attention_bytes_per_token
    bytes_per_token = sizes.layers * block_bytes_per_token + 8 * sizes.vocabulary
    activation_bytes = bytes_per_token * tokens * job.train.micro_batch_size

    ranks_sharing_memory = job.world_size if hardware.is_memory_shared else 1
    return ranks_sharing_memory * (state_bytes + activation_bytes) < hardware.memory_gib * GIB / 2
