"""The torch-free half of an engine: what it cannot run, and what it asks of a platform."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from xbackend.job.plugin_groups import ENGINES
from xbackend.spec.registry import find_plugin, load_object, usable_plugins

if TYPE_CHECKING:
    from xbackend.backend import Backend
    from xbackend.engines.base import Engine
    from xbackend.family import Family
    from xbackend.job.footprint import Footprint, Holding
    from xbackend.job.schema import Job
    from xbackend.spec.backend import BackendSpec


class EngineSpec(ABC):
    """What an entry point in `xbackend.engines` names."""

    name: str
    #: A job that names no engine gets, of those that can run it, the one with the lowest number.
    preference: int = 100
    #: `module:class` of the `Engine`.
    runtime: str
    #: Keys of `[parallel]` that change only speed, and mean nothing to this engine.
    ignores: tuple[str, ...] = ()

    @abstractmethod
    def lacks(self, job: "Job") -> Iterable[str]:
        """What the job asks for and this engine cannot do on any devices, each as the settings that ask for it."""

    @staticmethod
    def _offloading(job: "Job") -> Iterator[str]:
        return (f"memory.{key}" for key in ("offload_optimizer", "offload_parameters") if getattr(job.memory, key))

    @staticmethod
    def _half_gradients(job: "Job") -> Iterator[str]:
        if not job.train.fp32_gradients:
            yield "train.fp32_gradients = false"

    @staticmethod
    def _storing_apart(job: "Job") -> Iterator[str]:
        """For the engines that have `parallel.zero = 3`, which shards frozen weights too."""
        for key in ("frozen_dtype", "swap_blocks"):
            if getattr(job.memory, key) and job.parallel.zero == 3:
                yield f"memory.{key} together with parallel.zero = 3"

    def adjust(self, job: "Job") -> "Job":
        """Change, with a note, settings that would keep this engine from training as the others do."""
        return job

    def batch_problems(self, job: "Job") -> Iterable[str]:
        """Why this engine cannot run a job whose devices and batch are settled."""
        return ()

    def needs_ordered_launches(self, job: "Job") -> bool:
        """See `Request.ordered_launches`."""
        return False

    def footprint(self, job: "Job", holding: "Holding", platform: "BackendSpec") -> "Footprint":
        """What it keeps and sends for these weights. It is in the `footprint` module beside the spec's."""
        found: Footprint = _footprint(type(self).__module__)(job, holding, platform)
        return found

    def load(self, job: "Job", family: "Family", backend: "Backend") -> "Engine":
        engine: Engine = load_object(self.runtime)(job, family, backend)
        return engine


@functools.cache
def _footprint(spec_module: str) -> Any:
    return load_object(f"{spec_module.rpartition('.')[0]}.footprint:footprint")


def engine_spec(name: str | None) -> EngineSpec:
    """Return the spec of the engine `name`. Raises InputError if it is not installed, or is broken."""
    assert name is not None, "choose_engine comes first"
    spec: EngineSpec = find_plugin(ENGINES, name)
    return spec


def engine_names() -> list[str]:
    """Return the names of the usable engines, the preferred one first."""
    specs: list[EngineSpec] = usable_plugins(ENGINES)
    return [spec.name for spec in sorted(specs, key=lambda spec: spec.preference)]
