"""Implements `xb verify`: runs a few updates of a job, and compares them with a reference.

Each run produces a `Trace` of losses, gradient norms and compressed gradients. The reference is the trace of the stock
model (as transformers or diffusers builds it) in one CPU process, or a trace recorded earlier.

Modules that load torch are imported inside functions, after the job is resolved. Resolving sets environment variables
that torch reads on import.
"""

import functools
from dataclasses import dataclass, replace
from pathlib import Path

from xbackend.errors import InputError
from xbackend.job.diffusion_tables import SampleSettings
from xbackend.job.engine import choose_engine
from xbackend.job.file import JobFile
from xbackend.job.model import ResolvedModel, fetch_and_inspect_weights, find_local_weights
from xbackend.job.optimizer import reason_for_unsharded_state
from xbackend.job.schema import Job
from xbackend.launch.options import LaunchOptions
from xbackend.launch.resolve import resolve_job
from xbackend.messages import note
from xbackend.ranks import launcher_rank_info
from xbackend.runplan import Setup, plan_setup
from xbackend.verify.identity import require_same_training
from xbackend.verify.tolerances import measure_rounding_errors
from xbackend.verify.trace import RoundingErrors, Trace, TrainingIdentity, read_trace, require_writable, write_trace
from xbackend.verify.verdict import Verdict, compare_traces

_DEFAULT_STEPS = 3
#: Without a warm-up, a higher rate blows rounding differences up within a few updates, and a lower one is lost
#: in the rounding of the weights.
_LEARNING_RATE = 1e-4
#: The function that each worker runs.
_WORKER = "xbackend.verify.engine_run:trace_engine"


@dataclass(frozen=True)
class Options:
    """The flags of `xb verify`."""

    #: The number of updates, of layers, and of samples per update. Where one is None, it comes from the trace in
    #: `against`, or else has its default.
    steps: int | None = None
    layers: int | None = None
    samples: int | None = None
    #: The file to write this run's trace to.
    record: Path | None = None
    #: The file of a recorded trace, which takes the place of the stock model as the reference.
    against: Path | None = None
    #: A factor for every tolerance.
    slack: float = 1.0


def verify(file: JobFile, launch: LaunchOptions, options: Options) -> Verdict | None:
    """Run a few updates of the job and of its reference, and compare them.

    Under a launcher, the first rank returns the verdict and the others return None.
    """
    reference = None
    if options.against:
        reference = read_trace(options.against)
        options = _with_recorded_sizes(options, reference.identity)
    if options.record:
        require_writable(options.record)

    nodes = file.job.cluster.nodes
    if nodes > 1 and not launch.rehearse and launcher_rank_info() is None:
        note(f"verifying on this machine alone, not on {nodes} nodes")
        file = replace(file, job=file.job.with_values(cluster={"nodes": 1}))

    steps = options.steps or _DEFAULT_STEPS
    simplify = functools.partial(_simplify_training, steps=steps)
    resolved = resolve_job(file, launch, worker=_WORKER, simplify=simplify)
    setup = _plan_reduced_job(resolved.file, resolved.model, launch=launch, options=options)

    from xbackend.verify.scope import identify_training

    identity = identify_training(setup, steps)
    if reference is not None:
        require_same_training(identity, reference.identity)

    trace: Trace | None = resolved.machine.run(resolved.file.job.world_size, setup, identity)
    if trace is None:
        return None

    if reference is None:
        reference = _run_reference(setup, trace)
        if _needs_rounding_errors(setup.job, trace, reference, options):
            trace.rounding_errors = _run_reference_in_half_precision(setup, trace, reference)
    verdict = compare_traces(trace, reference, options.slack)

    if options.record:
        write_trace(options.record, trace.model_copy(update={"failed_verification": not verdict.passed}))
        kilobytes = options.record.stat().st_size / 1e3
        note(f"recorded {options.record} ({kilobytes:,.0f} kB)")
    return verdict


def _with_recorded_sizes(options: Options, recorded: TrainingIdentity) -> Options:
    """Return `options` with a recorded trace's numbers of updates, layers and samples. No flag may contradict those."""
    recorded_sizes = {"steps": recorded.steps, "layers": recorded.layers, "samples": recorded.global_batch_size}
    for flag, recorded_size in recorded_sizes.items():
        given_size = getattr(options, flag)
        if given_size is not None and given_size != recorded_size:
            raise InputError(f"--{flag} is {given_size}, but the trace has {recorded_size}. Leave it out.")

    return replace(options, steps=recorded.steps, layers=recorded.layers, samples=recorded.global_batch_size)


def _simplify_training(job: Job, steps: int) -> Job:
    """Return the job with `steps` updates of AdamW, which is the optimizer that the tolerances are for.

    The moving average, exports and sampling are turned off, since they do not affect the trained weights.
    """
    unusual_setting = reason_for_unsharded_state(job)
    if unusual_setting:
        note(f"verifying with adamw and master weights, in place of {unusual_setting}")
        adamw: dict[str, object] = {"name": "adamw", "betas": None, "eps": None, "options": {}}
        # The engine is chosen first, so that it is the one that the real job would train on.
        job = choose_engine(job)
        job = job.with_values(optimizer=adamw, train={"master_weights": None})

    job = job.with_values(
        train={"steps": steps, "epochs": None, "max_epochs": None},
        optimizer={"lr": _LEARNING_RATE},
    )
    return job.model_copy(update={"ema": None, "export": None, "sample": SampleSettings()})


def _plan_reduced_job(file: JobFile, model: ResolvedModel, *, launch: LaunchOptions, options: Options) -> Setup:
    """Cut a resolved job's model and batch to a size that one process can repeat, and return the workers' setup."""
    from xbackend.modeling.loading import load_family, print_source_warnings
    from xbackend.verify.scope import shrink_batch, truncate_model

    model = fetch_and_inspect_weights(file, model)
    # The report on unused weights comes before the cut, since real training does use the layers that are cut here.
    print_source_warnings(model, load_family(model, "fp32"), find_local_weights(model))

    model = truncate_model(file.job, model, options.layers)
    file = replace(file, job=shrink_batch(file.job, options.samples))
    return plan_setup(file, model, launch.platform.name, launch.emulate, no_zeros=True)


def _run_reference(setup: Setup, trace: Trace) -> Trace:
    """Repeat the training of `trace` with the stock model in fp32, and return the stock model's trace."""
    from xbackend.verify.reference import trace_reference

    note("running the reference")
    units = [layer.modules for layer in trace.layers]
    return trace_reference(setup, trace.identity, units)


def _needs_rounding_errors(job: Job, trace: Trace, reference: Trace, options: Options) -> bool:
    """Return whether the stock model's sensitivity to half precision must be measured.

    A pretrained model can be far more sensitive than the tolerances assume. So the sensitivity is measured before a
    job in half precision is failed, and for a recorded trace, which later serves as a reference.
    """
    if job.train.precision == "fp32":
        return False
    return options.record is not None or not compare_traces(trace, reference, options.slack).passed


def _run_reference_in_half_precision(setup: Setup, trace: Trace, fp32_reference: Trace) -> RoundingErrors | None:
    """Train the stock model in the job's precision, and return its errors against fp32, or None if it overflows."""
    from xbackend.verify.reference import trace_reference

    precision = setup.job.train.precision
    note(f"running the reference in {precision} too, to see what rounding alone does to this model")
    units = [layer.modules for layer in trace.layers]
    half_precision_reference = trace_reference(setup, trace.identity, units, precision)
    return measure_rounding_errors(half_precision_reference, fp32_reference)
