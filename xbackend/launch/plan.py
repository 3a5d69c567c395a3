"""Everything that can be settled, fetched and refused before a worker takes a device."""

import math
from dataclasses import dataclass
from pathlib import Path

from xbackend.data import builtin
from xbackend.data.sources import Corpus, prepare_corpora
from xbackend.data.tokens import open_splits
from xbackend.errors import InputError
from xbackend.job.file import JobFile
from xbackend.job.model import ResolvedModel
from xbackend.job.schema import Job
from xbackend.messages import note
from xbackend.training.folder import RunFolder


@dataclass(frozen=True)
class RunPlan:
    """What every worker is given."""

    job: Job
    platform: str
    emulate: bool
    rehearsal: bool
    model: ResolvedModel
    #: The folder of the pretrained weights, or None for random ones.
    weights: Path | None
    corpora: list[Corpus]
    steps: int
    folder: RunFolder


def plan_run(file: JobFile, model: ResolvedModel, platform: str, emulate: bool, rehearsal: bool) -> RunPlan:
    """For a job whose layout is settled."""
    job = file.job
    folder = RunFolder(file.path(file.output))
    corpora = prepare_corpora(file, model)
    splits = open_splits(corpora, job.data, model.sizes.vocabulary, job.train.seed)
    splits.train[0]  # Data of another tokenizer usually shows in any sample.
    samples = len(splits.train)
    steps = job.train.steps or math.ceil(round((job.train.epochs or 0) * samples / job.global_batch_size, 9))
    note(f"{samples:,} training samples: the run is {steps * job.global_batch_size / samples:.3g} epochs")
    weights = _fetch_weights(model)
    folder.check(rehearsal)
    return RunPlan(_resolved(file, model), platform, emulate, rehearsal, model, weights, corpora, steps, folder)


def _fetch_weights(model: ResolvedModel) -> Path | None:
    if not model.pretrained or model.location is None:
        return None
    if Path(model.location).is_absolute():
        return Path(model.location)
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(model.location, allow_patterns=["model*.safetensors", "model*.index.json"]))
    except Exception as error:  # The client's errors have no common base.
        raise InputError(f"model.source: the weights of {model.location} could not be downloaded: {error}") from None


def _resolved(file: JobFile, model: ResolvedModel) -> Job:
    """The job with nothing left that depends on where its file lies."""
    data = file.job.data
    paths = [
        entry
        if entry.path.startswith(builtin.PREFIX)
        else entry.model_copy(update={"path": str(file.path(entry.path))})
        for entry in data.path or ()
    ]
    is_folder = data.tokenizer and file.path(data.tokenizer).exists()
    return file.job.with_values(
        model={
            "family": model.family.name,
            "source": model.location or file.job.model.source,
            "init": "pretrained" if model.pretrained else "random",
        },
        data={
            "path": paths,
            "tokenizer": str(file.path(data.tokenizer)) if data.tokenizer and is_folder else data.tokenizer,
            "cache": data.cache and str(file.path(data.cache)),
        },
        output={"dir": str(file.path(file.output))},
    )
