"""The interface that describes a training engine (megatron, deepspeed, mesh or a plug-in) without importing torch.

An engine has two classes. Its `EngineSpec` lets commands validate and plan a job quickly. Its `Engine` runs the
training step, and is imported only in the workers, by `EngineSpec.load`.
"""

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
    """The capabilities of one engine. Each entry point in the group `xbackend.engines` refers to an instance."""

    name: str
    #: The engine's priority. Among the engines that can run a job, the one with the lowest number is the default.
    preference: int = 100
    #: The import path of the `Engine` class, as `module:class`.
    runtime: str
    #: Keys of `[parallel]` that affect only speed, and that this engine does not implement. They are reset.
    ignored_parallel_keys: tuple[str, ...] = ()

    @abstractmethod
    def find_unsupported_settings(self, job: "Job") -> Iterable[str]:
        """Return the job's settings that this engine does not support, on any number of devices.

        Each is spelled as in a job file, such as "train.fp32_gradients = false". An empty result accepts the job.
        """

    @staticmethod
    def _find_offload_settings(job: "Job") -> Iterator[str]:
        """Yield the job's offloading settings, for an engine that must report them as unsupported."""
        if job.memory.offload_optimizer:
            yield "memory.offload_optimizer"
        if job.memory.offload_parameters:
            yield "memory.offload_parameters"

    @staticmethod
    def _find_bf16_gradient_settings(job: "Job") -> Iterator[str]:
        """Yield the job's setting for bf16 gradients, for an engine that supports only fp32 gradients."""
        if not job.train.fp32_gradients:
            yield "train.fp32_gradients = false"

    @staticmethod
    def _find_zero_3_frozen_weight_settings(job: "Job") -> Iterator[str]:
        """Yield the job's frozen-weight settings if it uses ZeRO-3, for an engine that cannot combine the two."""
        if job.parallel.zero != 3:
            return
        if job.memory.frozen_dtype:
            yield "memory.frozen_dtype together with parallel.zero = 3"
        if job.memory.swap_blocks:
            yield "memory.swap_blocks together with parallel.zero = 3"

    def adjust(self, job: "Job") -> "Job":
        """Return the job with any changes that this engine needs to train like the others. Print a note for each."""
        return job

    def batch_problems(self, job: "Job") -> Iterable[str]:
        """Return error messages if the engine cannot run the job's batch. The devices and batch size are set by now."""
        return ()

    def needs_ordered_launches(self, job: "Job") -> bool:
        """Return whether the engine relies on a collective starting before the kernels that are queued after it."""
        return False

    def footprint(self, job: "Job", rank_weights: "RankWeights", platform: "BackendSpec") -> "Footprint":
        """Estimate the engine's memory use and communication volume on one rank, for the planner.

        `rank_weights` counts the weights of that rank. By default this calls the function `footprint` in the module
        `footprint.py` of the package that defines the spec's class.
        """
        estimate = _footprint_function(type(self).__module__)
        return estimate(job, rank_weights, platform)

    def load(self, job: "Job", family: "Family", backend: "Backend") -> "Engine":
        """Import the `Engine` class that `runtime` names, and construct it for the job."""
        engine_class = load_object(self.runtime)
        engine: Engine = engine_class(job, family, backend)
        return engine


@functools.cache  # The planner calls this for each of thousands of layouts.
def _footprint_function(spec_module: str) -> "FootprintFunction":
    """Import the function `footprint` from the `footprint` module in the same package as `spec_module`."""
    package = spec_module.rpartition(".")[0]
    function: FootprintFunction = load_object(f"{package}.footprint:footprint")
    return function


def engine_spec(name: str | None) -> EngineSpec:
    """Return the spec of the engine `name`. Raises InputError if it is not installed, or is broken."""
    assert name is not None, "parallel.engine is not set: call choose_engine first"
    spec: EngineSpec = find_plugin(ENGINES, name)
    return spec


def engine_names() -> list[str]:
    """Return the names of the usable engines, the preferred one first."""
    specs: list[EngineSpec] = usable_plugins(ENGINES)
    return [spec.name for spec in sorted(specs, key=lambda spec: spec.preference)]
