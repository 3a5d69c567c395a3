"""Prepare this machine for a job's workers, and run a function on them.

There are two modes. Normally this process starts one worker process per rank. If an external launcher such as torchrun
started this process, it is already one of the workers, and runs the function itself.
"""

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
    worker_function: str
    #: This process's rank, if a launcher such as torchrun started it. If None, `run` starts the workers itself.
    rank_info: RankInfo | None
    #: The number of visible devices. None if there is no limit (on a CPU or emulated), or under a launcher.
    visible_device_count: int | None

    @property
    def is_first_rank(self) -> bool:
        """Whether this process does the once-per-run work. That is the workers' parent, or a launcher's rank 0."""
        return self.rank_info is None or self.rank_info.rank == 0

    def run(self, ranks: int, *arguments: object) -> Any:
        """Run the worker on `ranks` new processes, and return the first one's result.

        Under a launcher, this process is one of the workers, so it runs the function itself.
        """
        return self._run_function(self.worker_function, ranks, arguments)

    def run_on_one_rank(self, function: str, *arguments: object) -> Any:
        """Like `run`, but call another `module:function` on one rank. This keeps torch out of the workers' parent."""
        return self._run_function(function, 1, arguments)

    def _run_function(self, function: str, ranks: int, arguments: tuple[object, ...]) -> Any:
        if self.rank_info is None:
            return run_workers(ranks, function, *arguments)[0]
        return load_object(function)(self.rank_info, *arguments)


def open_machine(file: JobFile, model: ResolvedModel, options: LaunchOptions, *, worker: str) -> Machine:
    """Set the platform's environment variables for a job, and return a `Machine` with the number of visible devices.

    The job's `parallel.engine` must be set. `worker` is the `module:function` that the ranks will run. Raises
    InputError if this machine does not have the platform.
    """
    job = file.job
    request = job_request(job)
    rendered_request = None
    if file.script_job:
        engine = file.script_job.parallel.engine or job.parallel.engine
        rendered_request = job_request(file.script_job.with_values(parallel={"engine": engine}))
    for text in apply_environment(options.platform, request, rendered_request):
        note(text)

    runtimes = [worker, engine_spec(job.parallel.engine).runtime, model.family.runtime, model.task.runtime]
    preload_worker_modules(options.platform, options.emulate, runtimes)

    rank_info = launcher_rank_info()
    device_count = available_devices(options.platform, request.intents, options.emulate, rank_info)
    return Machine(worker_function=worker, rank_info=rank_info, visible_device_count=device_count)


def preload_worker_modules(spec: BackendSpec, emulate: bool, objects: list[str]) -> None:
    """Register modules to import once in the fork server, so that each worker does not have to import them.

    `objects` are `module:name` paths. This does nothing on a real accelerator, whose workers are never forked. Modules
    of plug-ins are skipped, since their import can fail, and the workers import them instead.
    """
    if emulate or not spec.is_accelerator:
        preload(path for path in [spec.runtime, *objects] if is_built_in(path))


def available_devices(spec: BackendSpec, intents: Intents, emulate: bool, rank_info: RankInfo | None) -> int | None:
    """Return the number of visible accelerators, or None on a CPU, when emulating, or under a launcher.

    `intents` is the job's `[backend]` table. Raises InputError if the platform is not usable on this machine.
    """
    if rank_info is not None:
        # Loading the backend shows that the platform is installed. Each worker checks for its own device as it starts.
        spec.load(intents, emulate)
        return None
    if emulate or not spec.is_accelerator:
        return None

    # Count the devices in a worker, since a process that has touched a device holds memory on it afterwards.
    count: int | None = run_workers(1, f"{__name__}:count_devices", spec.name, intents)[0]
    return count


def count_devices(rank_info: RankInfo, platform: str, intents: Intents) -> int | None:
    """Return the platform's device count. `available_devices` runs this in a worker process."""
    return backend_spec(platform).load(intents).device_count()
