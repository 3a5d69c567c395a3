"""The interface through which a task validates a job, without importing torch or reading data.

A task is a training objective with its data, such as language-model pretraining or denoising. It has three parts, which
are imported separately, so that each command loads only what it uses:

- this spec, which `xb import` and `xb render` need;
- a `DataReader` (xbackend/data/reader.py), which finds, checks and prepares the data before any worker starts;
- a `Task` (xbackend/task.py), which runs in the workers and writes exports.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping

from pydantic import JsonValue

from xbackend.files.documents import DocumentValue
from xbackend.job.plugin_groups import TASKS
from xbackend.job.schema import Job
from xbackend.spec.family import FamilySpec, ModelSizes
from xbackend.spec.registry import family_spec, find_plugin, usable_plugins


class TaskSpec(ABC):
    """A task's rules for a job. An entry point in `xbackend.tasks` names one, and `train.objective` chooses it."""

    name: str
    #: `module:class` of the task's `DataReader`, which takes no arguments.
    data_reader: str
    #: `module:class` of the `Task`, which takes the resolved model.
    runtime: str
    #: What messages call the models that this task trains, as in "a language model".
    model_kind: str
    #: Whether the task supports `parallel.sequence_parallel`.
    allows_sequence_parallel: bool = True
    #: Whether dropout applies in training. If not, `lora.dropout` is turned off, and the `Task` turns off the model's.
    allows_dropout: bool = True
    #: Whether the loss compares the model with the one that the run began with.
    compares_with_starting_model: bool = False
    #: The options of `xb sample` that mean something to this task, by their names in `SampleRequest.options`.
    sample_options: Collection[str] = ()
    #: Whether a job that sets no `train.objective` gets this task if `recognizes_columns` accepts its data.
    reads_rows: bool = False

    @abstractmethod
    def can_train(self, family: FamilySpec) -> bool:
        """Return whether this task's batches fit the models of `family`."""

    def recognizes_columns(self, job: Job, columns: Collection[str]) -> bool:
        """Return whether rows with these columns are this task's. It is asked only if `reads_rows` is true."""
        return False

    def recognizes_keys(self, job: Job) -> bool:
        """Return whether the job's keys imply this task. It is asked where the rows cannot decide."""
        return False

    def problems(self, job: Job, sizes: ModelSizes) -> Iterable[str]:
        """Return an error message for each key of the job that this task or the model does not support."""
        return ()

    def layout_problems(self, job: Job) -> Iterable[str]:
        """Return an error message for each parallel degree that cannot split the job's samples evenly."""
        return ()

    def warnings(self, job: Job, sizes: ModelSizes) -> Iterable[str]:
        """Return a warning for each key that is valid for this task, but is probably unintended."""
        return ()

    @abstractmethod
    def with_toy_data(self, job: Job, toy_sizes: ModelSizes) -> Job:
        """Return the job with a few small, generated samples in place of its data, for `--rehearse`."""

    @abstractmethod
    def max_sample_tokens(self, job: Job, sizes: ModelSizes) -> int:
        """Return an upper bound on the tokens of one sample."""

    def fixed_tokens(self, job: Job) -> int | None:
        """Return the number of tokens that every sample has, or None if samples differ in length."""
        return None

    def describe_sample(self, job: Job, sizes: ModelSizes, tokens: int) -> str:
        """Describe the job's largest sample, which has `tokens` tokens, for `xb plan`."""
        return f"{tokens:,} tokens"

    def objective_settings(self, job: Job) -> dict[str, object]:
        """Return, by dotted key, the settings that change the loss. Compared traces must agree in them."""
        return {}

    def defaults_of_format_1(self, stored_job: Mapping[str, DocumentValue], sizes: ModelSizes) -> dict[str, JsonValue]:
        """Return, by dotted key, the defaults of the earlier release that wrote checkpoint format 1.

        Such a checkpoint does not record these settings, and its run must resume with their old values. `stored_job` is
        the job that the checkpoint has.
        """
        return {}


def task_spec(name: str) -> TaskSpec:
    """Return the spec of the task `name`. Raises InputError if it is not installed, or is broken."""
    spec: TaskSpec = find_plugin(TASKS, name)
    return spec


def list_task_specs() -> list[TaskSpec]:
    """Return the specs of all the installed tasks that are not broken."""
    return usable_plugins(TASKS)


def choose_task_spec(job: Job, default_task: str) -> TaskSpec:
    """Return the task that the job names, or else the one that its data implies, or else the model's `default_task`."""
    if job.train.objective:
        return task_spec(job.train.objective)
    default = task_spec(default_task)
    if job.inferred_task.name is None:
        return default
    # The rows may have been looked at before the model was known.
    inferred = task_spec(job.inferred_task.name)
    return inferred if inferred.model_kind == default.model_kind else default


def find_task_spec(job: Job, sizes: ModelSizes | None) -> TaskSpec:
    """Return the task that the job is trained with.

    `sizes` is None where the model's config is not on this machine. The job's `model.family` then decides.
    """
    if job.train.objective:
        return task_spec(job.train.objective)
    if sizes:
        return choose_task_spec(job, sizes.default_task)
    if job.model.family:
        return choose_task_spec(job, family_spec(job.model.family).default_task)
    return choose_task_spec(job, FamilySpec.default_task)
