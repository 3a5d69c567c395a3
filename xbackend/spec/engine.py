"""The torch-free half of an engine: what it cannot run, and what it asks of a platform."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from xbackend.spec.registry import load_object

if TYPE_CHECKING:
    from xbackend.backend import Backend
    from xbackend.engines.base import Engine
    from xbackend.family import Family
    from xbackend.job.schema import Job

ENGINES = {"megatron": "xbackend.engines.megatron.spec:SPEC"}


class EngineSpec(ABC):
    #: `module:class` of the `Engine`.
    runtime: str

    @abstractmethod
    def refusals(self, job: "Job") -> list[str]:
        """Why this engine cannot run a job whose devices and batch are settled. Empty when it can."""

    def needs_ordered_launches(self, job: "Job") -> bool:
        """See `Request.ordered_launches`."""
        return False

    def load(self, job: "Job", family: "Family", backend: "Backend") -> "Engine":
        engine: Engine = load_object(self.runtime)(job, family, backend)
        return engine


def engine_spec(name: str) -> EngineSpec:
    spec: EngineSpec = load_object(ENGINES[name])
    return spec
