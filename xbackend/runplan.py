"""Everything that can be settled, fetched and refused before a worker takes a device."""

import functools
import math
from dataclasses import dataclass, field, replace
from pathlib import Path

from xbackend.data import builtin
from xbackend.data.media.plan import prepare_media
from xbackend.data.samples import PreparedData
from xbackend.data.tokens import prepare_tokens
from xbackend.errors import InputError
from xbackend.job.components import locate
from xbackend.job.file import JobFile
from xbackend.job.model import ResolvedModel, fetch_weights, with_weights_read
from xbackend.job.optimizer import reason_for_unsharded_state
from xbackend.job.schema import Job
from xbackend.launch.machine import Machine
from xbackend.messages import note
from xbackend.ranks import RankInfo, launcher_rank_info
from xbackend.rundir.folder import RunFolder
from xbackend.rundir.manifest import Carried, Checkpoint, Damaged, ModelRecord, Position, record_model
from xbackend.rundir.resume import check_resume, find_resume, require_same_samples, start_position
from xbackend.spec.diffusion import RANDOM, SCHEDULER, TRANSFORMER, VAE, DiffusionSpec
from xbackend.spec.registry import load_object
from xbackend.training.trackers import require_trackers

_DIGESTED_SAMPLES = 16


@dataclass(frozen=True)
class Setup:
    """What a worker needs to make the job's first update."""

    job: Job
    platform: str
    emulate: bool
    model: ResolvedModel
    #: The folder or file of the pretrained weights, or None for random ones.
    weights: Path | None
    #: Random weights that would start at a constant are scattered, so that they hide no wrong split.
    no_zeros: bool
    data: PreparedData
    samples_per_epoch: int
    #: Of the order and the first samples, and of every byte of the training data.
    data_digest: str
    data_fingerprint: str
    carried: Carried = field(default_factory=Carried)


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
    #: The newer checkpoints that are passed over.
    damaged: tuple[Damaged, ...] = ()
    profile: bool = False
    #: When to stop and save, as `time.time()` counts.
    deadline: float | None = None


def plan_setup(file: JobFile, model: ResolvedModel, platform: str, emulate: bool, no_zeros: bool) -> Setup:
    """For a job whose layout is settled."""
    job, rules = file.job, model.sizes.diffusion
    require_trackers(job)
    if reason_for_unsharded_state(job):
        # In a worker where there will be some, so that the supervising process loads no torch and holds no device.
        Machine(f"{__name__}:try_optimizer", launcher_rank_info(), None).run(1, job)
    data = prepare_media(file, model, rules) if rules else prepare_tokens(file, model)
    _require_later_components(job, model)
    data_digest = data.digest(job, _DIGESTED_SAMPLES)  # Data of another tokenizer fails here.
    model = with_weights_read(file, model)
    weights = fetch_weights(model.family, model.location) if model.pretrained and model.location else None
    return Setup(
        job=_resolved(file, model),
        platform=platform,
        emulate=emulate,
        model=model,
        weights=weights,
        no_zeros=no_zeros,
        data=data,
        samples_per_epoch=len(data.splits(job).train),
        data_digest=data_digest,
        data_fingerprint=data.fingerprint(job),
    )


def _require_later_components(job: Job, model: ResolvedModel) -> None:
    """A full cache stands in for the encoders, but not when a run comes to export a pipeline or decode a sample."""
    if not isinstance(spec := model.family, DiffusionSpec):
        return
    if job.export and job.export.format == "comfyui":
        spec.comfyui_name("")  # It raises if the family has no such form.
    needed = {VAE: "sample.prompts"} if job.sample.prompts else {}
    if job.export and not job.lora:
        needed |= {name: "[export]" for name in spec.components if name not in (TRANSFORMER, SCHEDULER)}
    for name, user in needed.items():
        try:
            if model.components.get(name) != RANDOM:
                locate(spec, name, model.components)
        except InputError as error:
            raise InputError(f"{user} needs the {name}: {error}") from None


def try_optimizer(rank_info: RankInfo | None, job: Job) -> None:
    load_object("xbackend.engines.optimizers.unsharded:try_optimizer")(job)


def plan_run(setup: Setup, rehearsal: bool, damaged: tuple[Damaged, ...] = ()) -> RunPlan:
    job, batch = setup.job, setup.job.global_batch_size
    folder = RunFolder(Path(str(job.output.dir)))
    folder.check(rehearsal)
    record_in = functools.partial(
        record_model, setup.model, setup.weights, seed=job.train.seed, no_zeros=setup.no_zeros
    )
    record = record_in()
    resume, damaged = find_resume(job, None if folder.holds_a_rehearsal else folder.checkpoints, damaged)
    start, in_place = Position(), resume is not None and resume.folder.parent == folder.checkpoints
    if resume:
        check_resume(resume, job, record_in(format_version=resume.manifest.format_version), setup.carried)
        is_same_data = resume.manifest.has_data(digest=setup.data_digest, fingerprint=setup.data_fingerprint)
        if in_place and not is_same_data:
            require_same_samples(resume, job, setup.carried)
        start = start_position(resume, is_same_data=is_same_data, is_own=in_place)
        start = Position(start.step, setup.data.aligned(job, start.samples))
    limits = (count * setup.samples_per_epoch for count in (job.train.epochs, job.train.max_epochs) if count)
    ends = [start.step + math.ceil(round((wanted - start.samples) / batch, 9)) for wanted in limits]
    steps = min([*ends, job.train.steps] if job.train.steps else ends)
    epochs = (start.samples + (steps - start.step) * batch) / setup.samples_per_epoch
    note(f"{setup.samples_per_epoch:,} training samples: the run is {epochs:.3g} epochs")
    return RunPlan(setup, rehearsal, record, folder, resume, in_place, start, steps, damaged)


def plan_again(plan: RunPlan, damage: Damaged) -> RunPlan:
    """Without the checkpoint that it was to resume. There is no falling back in another run's folder."""
    if not plan.in_place:
        raise damage
    again = plan_run(plan.setup, plan.rehearsal, (*plan.damaged, damage))
    return replace(again, profile=plan.profile, deadline=plan.deadline)


def _resolved(file: JobFile, model: ResolvedModel) -> Job:
    """The job with nothing left that depends on where its file lies, and nothing that a checkpoint must not hold."""
    job = file.job.without_secrets()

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
            "source": model.source or job.model.source,
            "components": {name: model.components[name] for name in job.model.components},
            "init": "pretrained" if model.pretrained else "random",
        },
        data={
            "path": [entry.model_copy(update={"path": absolute(entry.path)}) for entry in job.data.path or ()],
            "tokenizer": if_folder(job.data.tokenizer),
            **{key: absolute(getattr(job.data, key)) for key in ("cache", "captions", "images", "folder")},
        },
        cluster={"hardware": if_folder(job.cluster.hardware)},
        eval={key: absolute(getattr(job.eval, key)) for key in ("path", "captions")},
        sample={"images": list(map(absolute, job.sample.images))},
        checkpoint={"start_from": absolute(job.checkpoint.start_from)},
        output={"dir": str(file.path(file.output))},
    )
