"""The torch-free half of an engine: what it cannot run, and what it asks of a platform."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from xbackend.job.plugin_groups import ENGINES
from xbackend.spec.registry import find_plugin, load_object, usable_plugins

if TYPE_CHECKING:
    from xbackend.backend import Backend
    from xbackend.engines.base import Engine
    from xbackend.family import Family
    from xbackend.job.footprint import Footprint, RankWeights
    from xbackend.job.schema import Job
    from xbackend.spec.backend import BackendSpec

    FootprintFunction = Callable[[Job, RankWeights, BackendSpec], Footprint]


class EngineSpec(ABC):
    """An engine, as far as it can be known without torch. An entry point in `xbackend.engines` names one."""

    name: str
    #: A job that names no engine gets, of those that can run it, the one with the lowest number.
    preference: int = 100
    #: `module:class` of the `Engine`.
    runtime: str
    #: Keys of `[parallel]` that change only speed, and mean nothing to this engine.
    ignores: tuple[str, ...] = ()

    @abstractmethod
    def lacks(self, job: "Job") -> Iterable[str]:
        """Name, as a job file would, each of the job's settings that this engine cannot run on any devices."""

    @staticmethod
    def _offloading(job: "Job") -> Iterator[str]:
        """Name the job's offloading settings, for the `lacks` of an engine that cannot offload."""
        if job.memory.offload_optimizer:
            yield "memory.offload_optimizer"
        if job.memory.offload_parameters:
            yield "memory.offload_parameters"

    @staticmethod
    def _half_gradients(job: "Job") -> Iterator[str]:
        """Name the job's request for bf16 gradients, for the `lacks` of an engine that adds them up in fp32."""
        if not job.train.fp32_gradients:
            yield "train.fp32_gradients = false"

    @staticmethod
    def _frozen_storage_with_zero_3(job: "Job") -> Iterator[str]:
        """Name the job's special storage of frozen weights, for the `lacks` of an engine whose ZeRO-3 shards them."""
        if job.parallel.zero != 3:
            return
        if job.memory.frozen_dtype:
            yield "memory.frozen_dtype together with parallel.zero = 3"
        if job.memory.swap_blocks:
            yield "memory.swap_blocks together with parallel.zero = 3"

    def adjust(self, job: "Job") -> "Job":
        """Change, with a note, settings that would keep this engine from training as the others do."""
        return job

    def batch_problems(self, job: "Job") -> Iterable[str]:
        """Say why this engine cannot run a job whose devices and batch are settled, if it cannot."""
        return ()

    def needs_ordered_launches(self, job: "Job") -> bool:
        """Return whether the engine counts on a collective starting before the computation that is queued after it."""
        return False

    def footprint(self, job: "Job", holding: "RankWeights", platform: "BackendSpec") -> "Footprint":
        """Estimate the bytes that the engine keeps and sends for one rank's weights, `holding`.

        The function `footprint`, in the module of that name beside the spec's own, does the work.
        """
        estimate = _footprint_function(type(self).__module__)
        return estimate(job, holding, platform)

    def load(self, job: "Job", family: "Family", backend: "Backend") -> "Engine":
        """Import the runtime half, and build it for the job."""
        engine_class = load_object(self.runtime)
        engine: Engine = engine_class(job, family, backend)
        return engine


@functools.cache  # The planner asks for each of thousands of layouts.
def _footprint_function(spec_module: str) -> "FootprintFunction":
    package = spec_module.rpartition(".")[0]
    function: FootprintFunction = load_object(f"{package}.footprint:footprint")
    return function


def engine_spec(name: str | None) -> EngineSpec:
    """Return the spec of the engine `name`. Raises InputError if it is not installed, or is broken."""
    assert name is not None, "choose_engine comes first"
    spec: EngineSpec = find_plugin(ENGINES, name)
    return spec


def engine_names() -> list[str]:
    """Return the names of the usable engines, the preferred one first."""
    specs: list[EngineSpec] = usable_plugins(ENGINES)
    return [spec.name for spec in sorted(specs, key=lambda spec: spec.preference)]
