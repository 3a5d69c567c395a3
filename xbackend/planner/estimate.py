"""The estimate for one layout of a job."""

from dataclasses import dataclass

from xbackend.job.model import ResolvedModel
from xbackend.job.schema import Job
from xbackend.planner.hardware import GIB, Hardware
from xbackend.planner.memory import StageMemory, stage_memory
from xbackend.planner.stages import Key, planned_stages
from xbackend.planner.timing import StepTime, peak_flops, step_time
from xbackend.planner.trace import ModelTrace
from xbackend.planner.workload import largest_sample
from xbackend.spec.engine import engine_spec
from xbackend.spec.registry import backend_spec
from xbackend.training.setup import load_family


@dataclass(frozen=True)
class Estimate:
    #: With its layout settled.
    job: Job
    stages: list[StageMemory]
    time: StepTime
    #: The bytes that a rank may take.
    capacity: float
    #: The model's own arithmetic, without recompute, over the devices' peak.
    mfu: float

    @property
    def fullest(self) -> StageMemory:
        return max(self.stages, key=lambda stage: stage.total)

    @property
    def fits(self) -> bool:
        return self.fullest.total <= self.capacity


class Estimator:
    """For the layouts of one job on one kind of device. It traces the model once per degree of tensor parallelism."""

    def __init__(self, job: Job, model: ResolvedModel, hardware: Hardware) -> None:
        self.hardware, self._job, self._spec = hardware, job, backend_spec(hardware.platform)
        self._family = load_family(model, job.train.precision)
        self._sample = largest_sample(job, self._family)
        self._traces: dict[tuple[int, bool], ModelTrace] = {}
        self.tokens = next(iter(self._family.stream_shapes(self._family.make_batch([self._sample])).values()))[1]

    def __call__(self, job: Job) -> Estimate:
        """For a settled job."""
        hardware, engine, split = (
            self.hardware,
            engine_spec(job.parallel.engine),
            (job.parallel.tp, job.parallel.sequence_parallel),
        )
        if split not in self._traces:
            self._traces[split] = ModelTrace(
                job, self._family, hardware, self._sample, self._job.train.micro_batch_size
            )
        stages = planned_stages(self._traces[split], Key.of(job))
        footprints = [engine.footprint(job, stage.holding, self._spec) for stage in stages]
        memory = [stage_memory(job, hardware, stages[rank], rank, footprints[rank]) for rank in range(len(stages))]
        time = step_time(job, hardware, stages, footprints)
        # Attention's backward pass counts as two forward passes, though its kernel makes the scores again.
        flops = sum(
            s.count
            * (s.passes.forward.matmul_flops + s.passes.backward.matmul_flops + 3 * s.passes.forward.attention_flops)
            for stage in stages
            for s in stage.stretches
        )
        mfu = flops * job.micro_batches / job.parallel.pp / time.total / peak_flops(job, hardware)
        sharers = job.world_size // job.cluster.nodes if hardware.is_memory_shared else 1
        return Estimate(job, memory, time, hardware.memory_gib * GIB / sharers, mfu)
