"""Everything that can be settled, fetched and refused before a worker takes a device."""

import math
from dataclasses import dataclass
from pathlib import Path

from xbackend.checkpoint.manifest import Checkpoint, ModelRecord, Position, record_model
from xbackend.checkpoint.resume import check_resume, find_resume, start_position
from xbackend.data import builtin
from xbackend.data.samples import digest
from xbackend.data.sources import Corpus, prepare_corpora
from xbackend.data.tokens import open_splits
from xbackend.job.file import JobFile
from xbackend.job.hub import fetch_weights
from xbackend.job.model import ResolvedModel
from xbackend.job.schema import Job
from xbackend.messages import note
from xbackend.training.folder import RunFolder

_DIGESTED_SAMPLES = 16


@dataclass(frozen=True)
class Setup:
    """What a worker needs to make the job's first update."""

    job: Job
    platform: str
    emulate: bool
    model: ResolvedModel
    #: The folder of the pretrained weights, or None for random ones.
    weights: Path | None
    #: Random weights that would start at a constant are scattered, so that they hide no wrong split.
    no_zeros: bool
    corpora: list[Corpus]
    samples_per_epoch: int
    data_digest: str


@dataclass(frozen=True)
class RunPlan:
    """What every worker of a run is given."""

    setup: Setup
    rehearsal: bool
    record: ModelRecord
    folder: RunFolder
    resume: Checkpoint | None
    #: Whether `resume` is this folder's own, and not another run's.
    in_place: bool
    start: Position
    steps: int


def plan_setup(file: JobFile, model: ResolvedModel, platform: str, emulate: bool, no_zeros: bool) -> Setup:
    """For a job whose layout is settled."""
    corpora = prepare_corpora(file, model)
    splits = open_splits(corpora, file.job.data, model.sizes.vocabulary, file.job.train.seed)
    data = len(splits.train), digest(splits.train, _DIGESTED_SAMPLES)  # Data of another tokenizer fails here.
    weights = fetch_weights(model.location) if model.pretrained and model.location else None
    return Setup(_resolved(file, model), platform, emulate, model, weights, no_zeros, corpora, *data)


def plan_run(setup: Setup, rehearsal: bool) -> RunPlan:
    job, batch = setup.job, setup.job.global_batch_size
    folder = RunFolder(Path(str(job.output.dir)))
    folder.check(rehearsal)
    record = record_model(setup.model, setup.weights, job.train.seed, setup.no_zeros)
    resume = find_resume(job, None if folder.holds_a_rehearsal else folder.checkpoints)
    start, in_place = Position(), resume is not None and resume.folder.parent == folder.checkpoints
    if resume:
        check_resume(resume, job, record)
        start = start_position(resume, setup.data_digest, in_place)
    wanted = (job.train.epochs or 0) * setup.samples_per_epoch
    steps = job.train.steps or start.step + math.ceil(round((wanted - start.samples) / batch, 9))
    epochs = (start.samples + (steps - start.step) * batch) / setup.samples_per_epoch
    note(f"{setup.samples_per_epoch:,} training samples: the run is {epochs:.3g} epochs")
    return RunPlan(setup, rehearsal, record, folder, resume, in_place, start, steps)


def _resolved(file: JobFile, model: ResolvedModel) -> Job:
    """The job with nothing left that depends on where its file lies."""
    job = file.job

    def absolute(path: str | None) -> str | None:
        return path if path is None or path.startswith(builtin.PREFIX) else str(file.path(path))

    def if_folder(name: str | None) -> str | None:
        return absolute(name) if name and file.path(name).exists() else name

    if job.lora and model.lora:
        settled = {key: getattr(model.lora, key) for key in ("rank", "alpha", "rslora")}
        job = job.with_values(lora=settled | {"adapter": if_folder(job.lora.adapter)})
    return job.with_values(
        model={
            "family": model.family.name,
            "source": model.location or job.model.source,
            "init": "pretrained" if model.pretrained else "random",
        },
        data={
            "path": [entry.model_copy(update={"path": absolute(entry.path)}) for entry in job.data.path or ()],
            "tokenizer": if_folder(job.data.tokenizer),
            "cache": absolute(job.data.cache),
        },
        checkpoint={"start_from": absolute(job.checkpoint.start_from)},
        output={"dir": str(file.path(file.output))},
    )
