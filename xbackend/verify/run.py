"""`xb verify`: trace the job as configured, and hold it to the reference or to a recorded trace."""

import functools
import os
from dataclasses import dataclass, replace
from pathlib import Path

from xbackend.errors import InputError
from xbackend.job.diffusion_tables import SampleSettings
from xbackend.job.engine import choose_engine
from xbackend.job.file import JobFile
from xbackend.job.model import weights_on_this_machine, with_weights_read
from xbackend.job.optimizer import reason_for_unsharded_state
from xbackend.job.schema import Job
from xbackend.launch.options import LaunchOptions
from xbackend.launch.resolve import resolve_job
from xbackend.messages import note
from xbackend.ranks import launcher_rank_info
from xbackend.runplan import plan_setup
from xbackend.verify.trace import Trace, read_trace, require_writable, write_trace
from xbackend.verify.verdict import Verdict, judge, measure_rounding, require_same_subject

DEFAULT_STEPS = 3
#: Without a warm-up, a higher rate blows rounding differences up within a few updates, and a lower one is lost
#: in the rounding of the weights.
_LR = 1e-4
WORKER = "xbackend.verify.engine_run:trace_engine"


@dataclass(frozen=True)
class Options:
    """None is the recorded trace's value where there is one, and else a default."""

    steps: int | None = None
    layers: int | None = None
    samples: int | None = None
    record: Path | None = None
    against: Path | None = None
    slack: float = 1.0


def verify(file: JobFile, launch: LaunchOptions, options: Options) -> Verdict | None:
    """Under a launcher, only the first rank has a verdict."""
    recorded = read_trace(options.against) if options.against else None
    if recorded:
        options = _as_recorded(options, recorded)
    if options.record:
        require_writable(options.record)
    if file.job.cluster.nodes > 1 and not launch.rehearse and launcher_rank_info() is None:
        note(f"verifying on this machine alone, not on {file.job.cluster.nodes} nodes")
        file = replace(file, job=file.job.with_values(cluster={"nodes": 1}))
    steps = options.steps or DEFAULT_STEPS
    resolved = resolve_job(file, launch, worker=WORKER, simplify=functools.partial(_plainly_trained, steps=steps))
    file = resolved.file
    job = file.job
    # Only now, since torch reads some variables as it loads.
    from xbackend.modeling.loading import load_family, report_source
    from xbackend.verify.scope import cut_batch, cut_model, subject_of

    model = with_weights_read(file, resolved.model)
    # Of the whole model, since the layers that are cut here are not unused in training.
    report_source(model, load_family(model, "fp32"), weights_on_this_machine(model))
    model = cut_model(job, model, options.layers)
    setup = plan_setup(
        replace(file, job=cut_batch(job, options.samples)), model, launch.platform.name, launch.emulate, no_zeros=True
    )
    subject = subject_of(setup, steps)
    if recorded:
        require_same_subject(subject, recorded.subject)
    trace: Trace | None = resolved.machine.run(job.world_size, setup, subject)
    if trace is None:
        return None
    if recorded is None:
        from xbackend.verify.reference import trace_reference

        note("running the reference")
        units, precision = [layer.modules for layer in trace.layers], job.train.precision
        recorded = trace_reference(setup, subject, units)
        # A trained model can be far more sensitive to rounding than the tolerances assume. A trace carries the
        # measure of that along, since it stands in for the reference.
        if precision != "fp32" and (options.record or not judge(trace, recorded, options.slack).passed):
            note(f"running the reference in {precision} too, to see what rounding alone does to this model")
            trace.rounding = measure_rounding(trace_reference(setup, subject, units, precision), recorded)
    verdict = judge(trace, recorded, options.slack)
    if options.record:
        write_trace(options.record, trace.model_copy(update={"departed": not verdict.passed}))
        note(f"recorded {options.record} ({os.path.getsize(options.record) / 1e3:,.0f} kB)")
    return verdict


def _plainly_trained(job: Job, steps: int) -> Job:
    """With the one optimizer that the tolerances are for, and nothing that does not reach the weights."""
    if cause := reason_for_unsharded_state(job):
        note(f"verifying with adamw and master weights, in place of {cause}")
        plain: dict[str, object] = {"name": "adamw", "betas": None, "eps": None, "options": {}}
        job = choose_engine(job).with_values(optimizer=plain, train={"master_weights": None})
    job = job.with_values(train={"steps": steps, "epochs": None, "max_epochs": None}, optimizer={"lr": _LR})
    return job.model_copy(update={"ema": None, "export": None, "sample": SampleSettings()})


def _as_recorded(options: Options, trace: Trace) -> Options:
    subject = trace.subject
    own = {"steps": subject.steps, "layers": subject.layers, "samples": subject.global_batch_size}
    for name, value in own.items():
        if getattr(options, name) not in (None, value):
            raise InputError(f"--{name} is {getattr(options, name)}, but the trace has {value}. Leave it out.")
    return replace(options, steps=subject.steps, layers=subject.layers, samples=subject.global_batch_size)
