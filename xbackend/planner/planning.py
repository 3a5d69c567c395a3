"""What the commands ask of the planner: a plan, the layout for "auto", and a warning."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from xbackend.engines.optimizers.unsharded import try_optimizer
from xbackend.errors import InputError
from xbackend.hardware.table import GIB, Hardware
from xbackend.job.checks import with_global_batch
from xbackend.job.file import JobFile
from xbackend.job.lora import resolve_lora
from xbackend.job.model import ResolvedModel
from xbackend.job.optimizer import reason_for_unsharded_state
from xbackend.job.schema import CHOICES, Job
from xbackend.messages import note
from xbackend.planner import report
from xbackend.planner.advice import set_flags, what_would_fit
from xbackend.planner.estimate import Estimator
from xbackend.planner.search import Ranking, omitted_keys, rank_layouts, value_of, with_keys
from xbackend.ranks import RankInfo


@dataclass(frozen=True)
class Plan:
    file: JobFile
    model: ResolvedModel
    estimator: Estimator
    ranking: Ranking

    def remedies(self) -> list[str]:
        if self.ranking.best:
            return []
        found = list(what_would_fit(self.file, self.model, self.estimator, self.ranking.open_keys))
        return found or [
            "Nothing that was tried. Shorten the samples, or raise train.global_batch_size for more devices"
        ]


def plan(file: JobFile, model: ResolvedModel, hardware: Hardware, only_auto: bool = False) -> Plan:
    job, open_keys = file.job, omitted_keys(file.job)
    if only_auto:
        open_keys = [key for key in open_keys if key in (*job.automatic, "parallel.engine")]
    if job.cluster.devices_per_node is None:
        visible = job.backend.visible_devices
        job = job.with_values(cluster={"devices_per_node": len(visible) if visible else hardware.devices_per_node})
    if job.train.global_batch_size is None:
        job = with_global_batch(job)
        note(f"train.global_batch_size is not set: keeping the {job.global_batch_size} that the job's own layout has")
    if reason_for_unsharded_state(job):
        try_optimizer(job)
    model = replace(model, lora=model.lora or resolve_lora(file))
    estimator = Estimator(job, model, hardware)
    return Plan(replace(file, job=job), model, estimator, rank_layouts(job, model, estimator, open_keys))


def choose_layout(file: JobFile, model: ResolvedModel, hardware: Hardware) -> Job:
    """The job with the best value for each key that it calls "auto"."""
    found = plan(file, model, hardware, only_auto=True)
    if (best := found.ranking.safest) is None:
        heading = f'no layout that "auto" may choose is expected to fit on {hardware.name}. These would:'
        raise InputError(f"{heading} {'. Or: '.join(found.remedies())}")
    keys = found.ranking.open_keys
    note(f'"auto" chose, for {best.job.world_size} x {hardware.name}: {set_flags(best.job, keys)}')
    return with_keys(
        with_global_batch(found.file.job), {key: value_of(best.job, key) for key in CHOICES if key in keys}
    )


def misgivings(rank_info: RankInfo | None, job: Job, model: ResolvedModel, hardware: Hardware) -> list[str]:
    """For a settled job."""
    return list(_misgivings(job, Estimator(job, model, hardware)))


def _misgivings(job: Job, estimator: Estimator) -> Iterator[str]:
    if job.train.precision not in estimator.hardware.tflops:
        yield next(report.warnings(job, estimator))
    if not (estimate := estimator(job)).fits or estimate.is_tight:
        verdict = "may not fit" if estimate.fits else "is not expected to fit"
        yield (
            f"the job {verdict}: an estimated {estimate.fullest.total / GIB:.1f} GiB per rank, where "
            f"{estimator.hardware.name} has {estimate.capacity / GIB:.1f}. `xb plan` shows what would"
        )
