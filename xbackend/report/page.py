"""Putting the page together. Whatever comes from a run passes through the template's escaping, and nowhere else."""

import base64
import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from importlib import resources
from typing import Any

import jinja2
import numpy as np

from xbackend.report import charts, history
from xbackend.report.charts import Chart, Curve, Scale, chart
from xbackend.report.layout import Layout, parse_layout
from xbackend.report.runs import Run, as_written
from xbackend.report.samples import gallery
from xbackend.verify.curves import Curves, Series, compare_curves, in_common

#: A figure's title, its axis, and what it is divided by.
_CHARTS: dict[str, tuple[str, Scale, float]] = {
    "loss": ("Loss", "logarithmic if wide", 1),
    "eval_loss": ("Validation loss, and test loss as a square", "logarithmic if wide", 1),
    "grad_norm": ("Gradient norm", "logarithmic if wide", 1),
    "lr": ("Learning rate", "from zero", 1),
    "tokens_per_second": ("Throughput, tokens per second", "from zero", 1),
    "samples_per_second": ("Throughput, samples per second", "from zero", 1),
    "peak_memory_bytes": ("Peak memory, GiB", "from zero", 2**30),
    "mfu": ("MFU, %", "from zero", 0.01),
    "loss_scale": ("Loss scale", "logarithmic if wide", 1),
}
#: For the whole page.
_MOST_LAYOUTS, _MOST_RANKS, _MOST_EVENTS = 16, 8192, 400
_FEWEST_EVENTS, _LONGEST_VALUE = 10, 1000


@dataclass(frozen=True)
class Use:
    """A stretch of a run in one layout."""

    run: Run
    after: int | None
    device: str


@np.errstate(over="ignore")  # A diverged run may hold any number, and what overflows is drawn as a gap.
def render_page(runs: Sequence[Run], sample_bytes: int) -> str:
    folder = resources.files("xbackend.templates") / "report"
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(str(folder)),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    templates.filters.update(whole="{:,}".format)
    style, script = ((folder / name).read_text(encoding="utf-8") for name in ("page.css", "page.js"))
    layouts = _layouts(runs)
    drawn = dict(itertools.islice(layouts.items(), _MOST_LAYOUTS))
    return templates.get_template("page.html.j2").render(
        runs=runs,
        made=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        style=style,
        script=script,
        digests={"style": _digest(style), "script": _digest(script)},
        frame=charts,
        summaries=[_summary(run) for run in runs],
        curves=list(filter(None, (_figure_chart(runs, key) for key in _CHARTS))),
        differences=list(filter(None, (_difference_chart(runs, key) for key in ("loss", "grad_norm")))),
        verdicts=[(run, compare_curves(_named(runs[0]), _named(run), None)) for run in runs[1:]],
        layouts=drawn,
        other_layouts=len(layouts) - len(drawn),
        most_ranks=_MOST_RANKS // max(len(drawn), 1),
        gallery=gallery(runs, sample_bytes),
        most_events=max(_MOST_EVENTS // len(runs), _FEWEST_EVENTS),
        **_job_tables([run for run in runs if run.job]),
    )


def _digest(text: str) -> str:
    return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


def _named(run: Run) -> Curves:
    return replace(run.curves, name=run.name)


def _summary(run: Run) -> dict[str, str]:
    def figure(key: str, pick: Any, form: str, unit: float = 1) -> str:
        values = run.curves[key].finite().values
        return form.format(pick(values) / unit) if values.size else ""

    def last(values: Any) -> Any:
        return values[-1]

    steps, planned = run.curves.steps, run.job.get("train.steps")
    return {
        "State": history.state(run.events),
        "Model": str(run.job.get("model.family", ""))[:_LONGEST_VALUE],
        "Updates": f"{steps[-1] if steps.size else 0:,}" + (f" of {planned:,}" if type(planned) is int else ""),
        "Last loss": figure("loss", last, "{:.5g}"),
        "Last validation": figure("eval_loss", last, "{:.5g}"),
        "Median tokens/s": figure("tokens_per_second", np.median, "{:,.0f}"),
        "Peak memory": figure("peak_memory_bytes", np.max, "{:,.2f} GiB", 2**30),
        "Restarts": f"{len(history.restarts(run.events)):,}" if run.events else "",
    }


def _figure_chart(runs: Sequence[Run], key: str) -> Chart | None:
    title, scale, unit = _CHARTS[key]
    curves = []
    for run in runs:
        series = Series(run.curves[key].steps, run.curves[key].values / unit)
        if key == "eval_loss":
            initial = run.curves["initial_eval_loss"].values[:1]
            series = Series(
                np.append(np.zeros(initial.size, np.int64), series.steps), np.append(initial, series.values)
            )
            curves.append(Curve(run, run.curves["test_loss"], "test"))
        curves.append(Curve(run, series))
    return chart(title, curves, scale)


def _difference_chart(runs: Sequence[Run], key: str) -> Chart | None:
    curves = []
    for run in runs[1:]:
        steps, first, own = in_common(runs[0].curves[key], run.curves[key])
        curves.append(Curve(run, Series(steps, own - first)))
    return chart(f"{_CHARTS[key][0]}, minus that of {runs[0].name}", curves, "linear")


def _layouts(runs: Sequence[Run]) -> dict[Layout, list[Use]]:
    """A run without events has the layout of its job."""
    layouts: dict[Layout, list[Use]] = {}
    for run in runs:
        starts = [event for event in run.events if event.kind == "start" and event.layout]
        for (layout, device), same in itertools.groupby(starts, lambda event: (event.layout, event.device)):
            assert layout is not None
            layouts.setdefault(layout, []).append(Use(run, next(same).step, device))
        stated = {key.partition(".")[2]: x for key, x in run.job.items() if key.startswith(("parallel.", "cluster."))}
        if not starts and (layout := parse_layout(stated)):
            layouts.setdefault(layout, []).append(Use(run, None, ""))
    return layouts


def _job_tables(runs: Sequence[Run]) -> dict[str, object]:
    """The keys in which the jobs differ, each with every run's value, and those that they share."""
    differing, shared = {}, {}
    tables = list(dict.fromkeys(key.partition(".")[0] for run in runs for key in run.job))
    keys = dict.fromkeys(key for run in runs for key in run.job if key != "output.dir")
    for key in sorted(keys, key=lambda key: tables.index(key.partition(".")[0])):
        values = [as_written(run.job[key]) if key in run.job else None for run in runs]
        shown = [value and value[:_LONGEST_VALUE] + "…" * (len(value) > _LONGEST_VALUE) for value in values]
        if len(set(values)) > 1:
            differing[key] = shown
        else:
            shared[key] = shown[0]
    return {"with_jobs": runs, "differing": differing, "shared": shared}
