"""Builds the report's tables: each run's summary, the layouts that the runs used, and their job settings."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from xbackend.report.history import Event, describe_state, list_restarts
from xbackend.report.layout import RankLayout, parse_layout
from xbackend.report.runs import ReportedRun

_GIB = 2**30
_MAX_VALUE_LENGTH = 1000


@dataclass(frozen=True)
class LayoutUse:
    """A period of a run during which it had one layout on one kind of device."""

    run: ReportedRun
    #: The last update before the period, or None if that is not known.
    after_step: int | None
    device: str


@dataclass(frozen=True)
class JobComparison:
    """The settings of the runs' jobs, by dotted key. The values are ready to show."""

    #: The runs whose jobs are known.
    runs: list[ReportedRun]
    #: The keys in which the jobs differ, each with every run's value, or with None where a run does not set it.
    differing: dict[str, list[str | None]]
    shared: dict[str, str | None]


def summarize_run(run: ReportedRun) -> dict[str, str]:
    """Return the run's row of the summary, by column heading. What is not known is the empty string."""
    losses = run.curves["loss"].finite().values
    validation_losses = run.curves["eval_loss"].finite().values
    throughputs = run.curves["tokens_per_second"].finite().values
    memory_peaks = run.curves["peak_memory_bytes"].finite().values
    restart_count = len(list_restarts(run.events))
    return {
        "State": describe_state(run.events),
        "Model": str(run.job.get("model.family", ""))[:_MAX_VALUE_LENGTH],
        "Updates": _describe_progress(run),
        "Last loss": f"{losses[-1]:.5g}" if losses.size else "",
        "Last validation": f"{validation_losses[-1]:.5g}" if validation_losses.size else "",
        "Median tokens/s": f"{np.median(throughputs):,.0f}" if throughputs.size else "",
        "Peak memory": f"{memory_peaks.max() / _GIB:,.2f} GiB" if memory_peaks.size else "",
        "Restarts": f"{restart_count:,}" if run.events else "",
    }


def _describe_progress(run: ReportedRun) -> str:
    """Return a text such as `1,200 of 5,000`, or only the updates made if the job states no number of them."""
    steps = run.curves.steps
    last_step = steps[-1] if steps.size else 0
    planned_steps = run.job.get("train.steps")
    if type(planned_steps) is not int:
        return f"{last_step:,}"
    return f"{last_step:,} of {planned_steps:,}"


def collect_layouts(runs: Sequence[ReportedRun]) -> dict[RankLayout, list[LayoutUse]]:
    """Return each layout that the runs used, with its uses. A run without recorded starts has its job's layout."""
    uses_by_layout = defaultdict(list)
    for run in runs:
        previous_start: Event | None = None
        for event in run.events:
            if event.kind != "start" or event.layout is None:
                continue
            if not _has_same_setup(event, previous_start):
                uses_by_layout[event.layout].append(LayoutUse(run, after_step=event.step, device=event.device))
            previous_start = event

        if previous_start is None:
            layout = _parse_job_layout(run)
            if layout is not None:
                uses_by_layout[layout].append(LayoutUse(run, after_step=None, device=""))
    return dict(uses_by_layout)


def _has_same_setup(start: Event, previous_start: Event | None) -> bool:
    """Return whether a restart kept the layout and the device. `previous_start` is None for the first start."""
    if previous_start is None:
        return False
    return start.layout == previous_start.layout and start.device == previous_start.device


def _parse_job_layout(run: ReportedRun) -> RankLayout | None:
    """Return the layout in the job's `[parallel]` and `[cluster]` settings, or None if they are incomplete."""
    settings = {}
    for key, value in run.job.items():
        table, _, name = key.partition(".")
        if table in ("parallel", "cluster"):
            settings[name] = value
    return parse_layout(settings)


def compare_jobs(runs: Sequence[ReportedRun]) -> JobComparison:
    """Sort the keys of the runs' jobs into those that differ and those that are shared."""
    runs_with_jobs = [run for run in runs if run.job]
    differing = {}
    shared = {}
    for key in _list_keys_by_table(runs_with_jobs):
        values = [_format_setting(run, key) for run in runs_with_jobs]
        shortened = [_shorten(value) for value in values]
        if len(set(values)) > 1:
            differing[key] = shortened
        else:
            shared[key] = shortened[0]
    return JobComparison(runs_with_jobs, differing, shared)


def _list_keys_by_table(runs: Sequence[ReportedRun]) -> list[str]:
    """Return each key of the jobs once, grouped by table. `output.dir` is omitted, since it always differs."""
    keys_by_table = defaultdict(list)
    for run in runs:
        for key in run.job:
            table = key.partition(".")[0]
            keys_by_table[table].append(key)

    keys = []
    for table_keys in keys_by_table.values():
        keys += [key for key in dict.fromkeys(table_keys) if key != "output.dir"]
    return keys


def _format_setting(run: ReportedRun, key: str) -> str | None:
    """Return the job's value much as TOML writes it, or None if the job does not have the key."""
    if key not in run.job:
        return None
    return json.dumps(run.job[key], ensure_ascii=False, default=str)


def _shorten(value: str | None) -> str | None:
    if value is None or len(value) <= _MAX_VALUE_LENGTH:
        return value
    return f"{value[:_MAX_VALUE_LENGTH]}…"
