"""The planner's entry points: ranking layouts for `xb plan`, resolving "auto" keys, and warning before a run.

A layout is a choice of engine, parallel degrees, ZeRO stage, micro-batch size and recompute mode.
"""

from dataclasses import dataclass, replace

from xbackend.engines.optimizers.trial import try_optimizer
from xbackend.errors import InputError
from xbackend.hardware.table import GIB, Hardware
from xbackend.job.checks import with_global_batch
from xbackend.job.file import JobFile
from xbackend.job.lora import resolve_lora
from xbackend.job.model import ResolvedModel
from xbackend.job.optimizer import reason_for_unsharded_state
from xbackend.job.schema import Job
from xbackend.messages import note
from xbackend.planner.advice import suggest_remedies
from xbackend.planner.estimate import Estimator
from xbackend.planner.keys import find_omitted_keys, format_set_flags, get_job_value, with_job_values
from xbackend.planner.report import format_precision_warning
from xbackend.planner.search import Ranking, rank_layouts
from xbackend.planner.trace import UntraceableModelError
from xbackend.ranks import RankInfo

_NO_REMEDY = "No remedy was found. Shorten the samples, or raise train.global_batch_size to allow more devices"


@dataclass(frozen=True, kw_only=True)
class Plan:
    """A job's ranked layouts, with the model and the estimator that produced them."""

    #: The job, with its devices and its global batch filled in.
    file: JobFile
    model: ResolvedModel
    estimator: Estimator
    ranking: Ranking

    def remedies(self) -> list[str]:
        """Return a line for each change that would make the job fit, or no lines if a layout fits already."""
        if self.ranking.best:
            return []
        remedies = list(suggest_remedies(self.file, self.model, self.estimator, self.ranking.searched_keys))
        return remedies or [_NO_REMEDY]


def plan(
    file: JobFile, model: ResolvedModel, hardware: Hardware, *, only_auto: bool = False, everything: bool = False
) -> Plan:
    """Rank the job's layouts on `hardware`, over the keys that the job omits or calls "auto".

    With `only_auto`, only the "auto" keys and an omitted engine are searched. Other omitted keys keep their defaults.
    With `everything`, the ranking also has the layouts that are known not to fit without an estimate.
    """
    searched_keys = find_omitted_keys(file.job, model.sizes)
    if only_auto:
        searched_keys = [key for key in searched_keys if key in file.job.auto_keys or key == "parallel.engine"]

    job = _with_devices_and_batch(file.job, hardware)
    if reason_for_unsharded_state(job):
        # Any optimizer but the default AdamW may come from another library. Reject it now if it cannot run.
        try_optimizer(job)
    if not model.lora:
        model = replace(model, lora=resolve_lora(file))

    estimator = Estimator(job, model, hardware)
    ranking = rank_layouts(job, model, estimator, searched_keys, everything=everything)
    return Plan(file=replace(file, job=job), model=model, estimator=estimator, ranking=ranking)


def _with_devices_and_batch(job: Job, hardware: Hardware) -> Job:
    """Fill in the devices per node and the global batch, which every layout of the job must share."""
    if job.cluster.devices_per_node is None:
        visible_devices = job.backend.visible_devices
        devices = len(visible_devices) if visible_devices else hardware.devices_per_node
        job = job.with_values(cluster={"devices_per_node": devices})
    if job.train.global_batch_size is None:
        job = with_global_batch(job)
        note(f"train.global_batch_size is not set: keeping the {job.global_batch_size} that the job's own layout has")
    return job


def choose_layout(file: JobFile, model: ResolvedModel, hardware: Hardware) -> Job:
    """Return the job with the best value for each key that it calls "auto". Raises InputError if no choice fits.

    For a model that the planner cannot estimate, those keys keep their defaults.
    """
    try:
        auto_plan = plan(file, model, hardware, only_auto=True)
    except UntraceableModelError as error:
        note(f'the keys that are "auto" have their defaults, since the model cannot be estimated: {error.reason}')
        return file.job

    chosen = auto_plan.ranking.best_with_margin
    if chosen is None:
        remedies = ". Or: ".join(auto_plan.remedies())
        raise InputError(f'no layout that "auto" may choose is expected to fit on {hardware.name}. Options: {remedies}')

    searched_keys = auto_plan.ranking.searched_keys
    note(f'"auto" chose, for {chosen.job.world_size} x {hardware.name}: {format_set_flags(chosen.job, searched_keys)}')
    chosen_values = {key: get_job_value(chosen.job, key) for key in searched_keys}
    return with_job_values(with_global_batch(auto_plan.file.job), chosen_values)


def estimate_warnings(rank_info: RankInfo | None, job: Job, model: ResolvedModel, hardware: Hardware) -> list[str]:
    """Return a warning if the device lacks the job's precision, and another if the job may not fit.

    The job's layout must be filled in. `rank_info` is unused: the launcher passes it to every worker function.
    """
    estimator = Estimator(job, model, hardware)
    warnings = []
    if job.train.precision not in estimator.hardware.tflops:
        warnings.append(format_precision_warning(job, estimator.hardware))

    try:
        estimate = estimator(job)
    except UntraceableModelError as error:
        return [*warnings, f"the model's memory cannot be estimated: {error.reason}"]

    if estimate.barely_fits or not estimate.fits:
        verdict = "may not fit" if estimate.fits else "is not expected to fit"
        warnings.append(
            f"the job {verdict}: an estimated {estimate.peak_memory.total / GIB:.1f} GiB per rank, where "
            f"{hardware.name} has {estimate.capacity_bytes / GIB:.1f}. Run `xb plan` for layouts that fit"
        )
    return warnings
