"""The `DataReader` interface: the part of a task that finds, checks and prepares data before any worker starts."""

from abc import ABC, abstractmethod
from pathlib import Path

from xbackend.data.samples import PreparedData
from xbackend.errors import InputError
from xbackend.job.file import JobFile
from xbackend.job.model import ResolvedModel
from xbackend.job.review import CheckReport
from xbackend.job.schema import Job
from xbackend.spec.registry import load_runtime


class DataReader(ABC):
    """Turns a job's files into the `PreparedData` that every worker is sent.

    `PreparedData` is a picklable index of the data, from which each worker opens its samples. A reader runs in the
    process that starts the workers, so it must not use an accelerator.
    """

    #: The `module:function` that `xb prepare` runs on each device to encode the data with frozen models, such as a VAE.
    #: It is called with (rank info, job, model, prepared data, platform, emulate). None if the data needs no encoding.
    encoding_worker: str | None = None

    @abstractmethod
    def prepare(self, file: JobFile, model: ResolvedModel) -> PreparedData:
        """Find and index the job's data. Raises InputError if it cannot be trained on."""

    def require_models(self, job: Job, model: ResolvedModel) -> None:
        """Raise InputError if a frozen model that the run needs only later, to export or to sample, is missing."""
        return

    def check_models(self, file: JobFile, model: ResolvedModel, report: CheckReport) -> None:
        """For `xb check`: add to `report` what is wrong with the frozen models that encode the data."""
        return

    def find_weight_warnings(self, file: JobFile, model: ResolvedModel, weights: Path) -> list[str]:
        """Return a warning for each thing in the data that the job cannot learn from the pretrained `weights`."""
        return []

    def check(self, file: JobFile, model: ResolvedModel, global_batch_size: int | None, report: CheckReport) -> None:
        """For `xb check`: add to `report` what will be read, what is left out, and `report.samples_to_show` samples.

        `global_batch_size` is None if the job's layout cannot run.
        """
        data = prepare_data(self, file, model)
        report.summary += self.describe(file.job, model, data, newly_encoded=0)
        if report.samples_to_show:
            self.show_samples(file, model, data, report)

    def show_samples(self, file: JobFile, model: ResolvedModel, data: PreparedData, report: CheckReport) -> None:
        """For `xb check --show`: add lines with the first `report.samples_to_show` samples to `report.summary`."""
        report.add("warning", f"--show has no effect: the task {model.task.name} does not print its samples")

    def count_unencoded(self, job: Job, data: PreparedData) -> int:
        """Return how many cache entries the `encoding_worker` has yet to write."""
        return 0

    def describe(self, job: Job, model: ResolvedModel, data: PreparedData, newly_encoded: int) -> list[str]:
        """Return the lines that `xb prepare` prints at its end. `newly_encoded` counts the cache entries it wrote."""
        return [f"{len(data.splits(job).train):,} training samples"]


def prepare_data(reader: DataReader, file: JobFile, model: ResolvedModel) -> PreparedData:
    """Return `reader.prepare`'s result. Another class than `PreparedData` would fail only when the run saves."""
    data = reader.prepare(file, model)
    if not isinstance(data, PreparedData):
        raise InputError(
            f"{model.task.name} is broken: {model.task.data_reader} prepares a {type(data).__name__}, which is not a "
            "subclass of PreparedData."
        )
    return data


def load_reader(model: ResolvedModel) -> DataReader:
    """Import and make the reader of the task that `model` is trained with."""
    reader_class = load_runtime(model.task.name, model.task.data_reader)
    reader: DataReader = reader_class()
    return reader
