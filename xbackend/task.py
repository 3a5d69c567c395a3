"""The `Task` interface: the part of a training objective that runs in the workers, exports the model and samples.

A task, such as language-model pretraining or denoising, is a plug-in with three parts. Its `TaskSpec` validates jobs
without torch, its `DataReader` prepares the data before the workers start, and its `Task` does the rest.

A `Family` builds one model architecture, and makes its batches and its loss. A `Backend` is the device platform. A
`Setup` holds the resolved job, model and prepared data. `Values` are the arrays of one sample, by name.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from xbackend.backend import Backend
from xbackend.data.samples import Splits, Values
from xbackend.errors import InputError
from xbackend.family import Family
from xbackend.job.adapters import ADAPTER_FORMATS
from xbackend.job.model import ResolvedModel
from xbackend.job.schema import Job
from xbackend.rundir.manifest import Checkpoint
from xbackend.runplan import Setup
from xbackend.spec.registry import load_runtime

if TYPE_CHECKING:
    from xbackend.checkpoint.model_export import ModelExport
    from xbackend.checkpoint.weights import TrainedModel
    from xbackend.engines.base import Engine
    from xbackend.faults.long_work import LongWork


@dataclass(frozen=True)
class SampleRequest:
    """What the user asks of `xb sample` or `xb chat`."""

    checkpoint: Checkpoint
    prompt: str
    seed: int | None
    #: The options that were typed, such as `max_tokens`. All are among the task's `sample_options`.
    options: Mapping[str, Any]


class ChatSession(ABC):
    """A conversation with a loaded model, which `xb chat` holds."""

    @abstractmethod
    def answer(self, text: str) -> str:
        """Return the answer to the user's next message. After an InputError, the conversation is as it was before."""

    @abstractmethod
    def reset(self) -> None:
        """Forget the conversation, except for its system prompt."""


class Task(ABC):
    """A training objective for one model. The training loop, the planner and the exporter use only this interface."""

    def __init__(self, model: ResolvedModel) -> None:
        self.model = model

    # Training.

    def load_family(self, precision: str) -> Family:
        """Return the model's family, set up to make this task's batches and to compute its loss.

        A task with batches or a loss of its own returns a `FamilyWrapper` around the family. LoRA is added afterwards.
        """
        return self.model.family.load(self.model.config, precision)

    def open_data(self, setup: Setup, family: Family, backend: Backend) -> Splits:
        """Open the prepared data in a worker. Every rank calls this before the engine takes the device's memory."""
        return setup.data.splits(setup.job)

    @abstractmethod
    def largest_values(self, job: Job, family: Family) -> Values:
        """Return dummy arrays for the largest sample that the job can have. The planner reads only their shapes."""

    def render_samples(
        self, setup: Setup, *, family: Family, engine: "Engine", long_work: "LongWork", folder: Path
    ) -> None:
        """Write a sample for each of `sample.prompts` into `folder`, during the run. Every rank calls this."""
        return

    def checkpoint_assets(self, setup: Setup) -> dict[str, bytes]:
        """Return the files that every checkpoint holds beside its tensors, such as a tokenizer, by name."""
        return {}

    # Exporting and generating.

    @abstractmethod
    def export_formats(self, *, as_adapter: bool) -> list[str]:
        """Return the values that `--format` may have for an adapter, or for a whole model. The first is the default."""

    def adapter_layer_name(self, adapter_format: str, layer: str) -> str:
        """Return a layer's name in an adapter file of that format. `layer` is its name in the stock model."""
        return ADAPTER_FORMATS[adapter_format].prefix + layer

    @abstractmethod
    def write_model(self, export: "ModelExport", folder: Path) -> None:
        """Write the trained model's config and weights into `folder`, as its stock library loads them."""

    def write_pipeline(self, export: "ModelExport", folder: Path) -> None:
        """Write the trained model together with the frozen models that it needs, if it needs any."""
        self.write_model(export, folder)

    def write_assets(self, checkpoint: Checkpoint, folder: Path) -> None:
        """Add the files that go with the weights to a finished export, of a model or of an adapter."""
        return

    @abstractmethod
    def sample(self, request: SampleRequest, load_model: Callable[[], "TrainedModel"], backend: Backend) -> str:
        """Generate from a checkpoint on one device, and return the text that `xb sample` prints.

        `load_model` builds the model, so a task calls it only once it has found the request to be valid.
        """

    def open_chat(
        self, request: SampleRequest, load_model: Callable[[], "TrainedModel"], backend: Backend
    ) -> ChatSession:
        """Load a checkpoint's model for `xb chat`, as `sample` does. The request's prompt is empty."""
        raise InputError(f"the run's task is {self.model.task.name}, whose models do not chat. Use `xb sample`.")


def load_task(model: ResolvedModel) -> Task:
    """Import the `Task` class that `model` is trained with, and return an instance for that model."""
    task_class = load_runtime(model.task.name, model.task.runtime)
    task: Task = task_class(model)
    return task
