"""The worker side of `xb eval`: load a model in the job's layout, and compute its validation metrics."""

from dataclasses import replace

from xbackend.backend import Backend
from xbackend.errors import InputError
from xbackend.faults.long_work import LongWork
from xbackend.messages import progress_bar
from xbackend.modeling.loading import load_family
from xbackend.ranks import RankInfo
from xbackend.rundir.metrics import Metrics
from xbackend.runplan import EvaluationPlan
from xbackend.spec.registry import backend_spec
from xbackend.training.evaluated_checkpoint import CheckpointLoader
from xbackend.training.evaluation import Evaluator
from xbackend.training.score_cache import StartingScores
from xbackend.training.setup import load_data, load_engine
from xbackend.training.starting_model import load_starting_model


def run_evaluation(rank_info: RankInfo, plan: EvaluationPlan) -> Metrics:
    """Take a device, and return the validation metrics, which are the same on every rank."""
    setup = plan.setup
    with backend_spec(setup.platform).load(setup.job.backend, setup.emulate) as backend:
        backend.start(rank_info)
        _require_agreement_on_checkpoint(plan, backend)
        return _evaluate(plan, backend)


def _require_agreement_on_checkpoint(plan: EvaluationPlan, backend: Backend) -> None:
    """Raise InputError if only some ranks have found a checkpoint. Under a launcher, each has looked for itself."""
    has_checkpoint = plan.checkpoint is not None
    some_have_one, some_have_none = backend.max_over_ranks(has_checkpoint, not has_checkpoint)
    if some_have_one and some_have_none:
        raise InputError(
            f"only some of the workers have found a checkpoint. Put {plan.setup.job.output.dir} on storage that all "
            "nodes share, or try again if the run has only just saved its first."
        )


def _evaluate(plan: EvaluationPlan, backend: Backend) -> Metrics:
    setup = plan.setup
    job = setup.job
    long_work = LongWork(backend)

    family = load_family(setup.model, job.train.precision)
    splits = long_work.run(lambda: load_data(setup, family, backend))
    scores = StartingScores(
        setup, plan.record, family=family, backend=backend, splits=replace(splits, test=None), training_samples=0
    )
    validation = scores.splits.validation
    assert validation is not None

    engine = load_engine(setup, family, backend)
    load_starting_model(
        engine,
        setup,
        family=family,
        scores=scores,
        has_checkpoint=plan.checkpoint is not None,
        report_progress=long_work.report_progress,
    )
    if plan.checkpoint:
        loader = CheckpointLoader(job=job, engine=engine, backend=backend)
        loader.load(plan.checkpoint, wants_newest=plan.wants_newest)
    backend.release_memory()

    evaluator = Evaluator(job=job, family=family, backend=backend, engine=engine, parts=splits.parts)
    with progress_bar("evaluating", evaluator.count_batches(validation)) as advance:
        return evaluator.evaluate("eval_loss", validation, after_batch=lambda: advance(1))
