"""Getting this machine ready for a job's workers, and starting them or becoming one."""

from dataclasses import dataclass
from typing import Any

from xbackend.job.engine_spec import engine_spec
from xbackend.job.file import JobFile
from xbackend.job.model import ResolvedModel
from xbackend.launch.environment import apply_environment, job_request
from xbackend.launch.options import LaunchOptions
from xbackend.launch.processes import preload
from xbackend.launch.workers import run_workers
from xbackend.messages import note
from xbackend.ranks import RankInfo, launcher_rank_info
from xbackend.spec.backend import BackendSpec
from xbackend.spec.intents import Intents
from xbackend.spec.registry import backend_spec, is_built_in, load_object


@dataclass(frozen=True)
class Machine:
    """The machine that this command runs on, and the function that its workers run."""

    #: `module:function` of the worker. The function's first argument is its `RankInfo`.
    worker: str
    #: This process's rank, if a launcher such as torchrun started it. If None, `run` starts the workers itself.
    rank_info: RankInfo | None
    #: How many devices are visible. None where any number of ranks can run, or where a launcher has decided.
    available: int | None

    @property
    def is_first_rank(self) -> bool:
        """Whether this process speaks for the run: it is either the workers' parent, or a launcher's rank 0."""
        return self.rank_info is None or self.rank_info.rank == 0

    def run(self, ranks: int, *arguments: object) -> Any:
        """Run the worker on `ranks` new processes, and return the first one's result.

        Under a launcher, this process is one of the workers, so it runs the function itself.
        """
        if self.rank_info is None:
            return run_workers(ranks, self.worker, *arguments)[0]
        return load_object(self.worker)(self.rank_info, *arguments)


def open_machine(file: JobFile, model: ResolvedModel, options: LaunchOptions, *, worker: str) -> Machine:
    """Set the platform's variables for a job that has an engine, and count the devices that they leave visible.

    Raises InputError if this machine lacks the platform.
    """
    job = file.job
    request = job_request(job)
    rendered_request = None
    if file.rendered:
        engine = file.rendered.parallel.engine or job.parallel.engine
        rendered_request = job_request(file.rendered.with_values(parallel={"engine": engine}))
    for text in apply_environment(options.platform, request, rendered_request):
        note(text)

    runtimes = [worker, engine_spec(job.parallel.engine).runtime, model.family.runtime, model.task.runtime]
    prepare_workers(options.platform, options.emulate, runtimes)

    rank_info = launcher_rank_info()
    available = available_devices(options.platform, request.intents, options.emulate, rank_info)
    return Machine(worker=worker, rank_info=rank_info, available=available)


def prepare_workers(spec: BackendSpec, emulate: bool, objects: list[str]) -> None:
    """Have the modules of the `module:name` paths in `objects` imported once, for all the workers that will be forked.

    Workers that take a device are never forks. A plug-in's modules can fail to load, so they are left to the workers.
    """
    if emulate or not spec.is_accelerator:
        preload(path for path in [spec.runtime, *objects] if is_built_in(path))


def available_devices(spec: BackendSpec, intents: Intents, emulate: bool, rank_info: RankInfo | None) -> int | None:
    """Return how many devices this machine has, or None if that is no limit. Raises InputError if it has none."""
    if rank_info is not None:
        # Loading the backend shows that the platform is installed. Each worker checks for its own device as it starts.
        spec.load(intents, emulate)
        return None
    if emulate or not spec.is_accelerator:
        return None

    # A worker counts them, since a process that has touched a device holds memory on it from then on.
    count: int | None = run_workers(1, f"{__name__}:count_devices", spec.name, intents)[0]
    return count


def count_devices(rank_info: RankInfo, platform: str, intents: Intents) -> int | None:
    """The worker that `available_devices` starts."""
    return backend_spec(platform).load(intents).device_count()
