"""Renders the report's HTML page from a Jinja template, with its charts, tables and samples.

`xb report` calls `render_page` with a `ReportedRun` (the metrics, job and events) for each run. The first run is the
baseline for comparisons. Text from a run is HTML-escaped by the template only, so it must be passed in unescaped.
"""

import base64
import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from importlib import resources
from importlib.resources.abc import Traversable

import jinja2
import numpy as np

from xbackend.report.charts import FRAME
from xbackend.report.gallery import build_gallery
from xbackend.report.metric_charts import draw_difference_charts, draw_metric_charts
from xbackend.report.runs import ReportedRun
from xbackend.report.tables import collect_layouts, compare_jobs, summarize_run
from xbackend.verify.curve_comparison import compare_curves
from xbackend.verify.verdict import Verdict

#: Limits for the whole page. `_MAX_RANKS` is divided among the drawn layouts, and `_MAX_EVENTS` among the runs.
_MAX_LAYOUTS = 16
_MAX_RANKS = 8192
_MAX_EVENTS = 400
_MIN_EVENTS_PER_RUN = 10


@dataclass(frozen=True)
class _InlineAsset:
    """The page's style sheet or its script."""

    text: str
    #: The SHA-256 of the text in Base64, by which the page's content security policy allows this text and no other.
    digest: str


@dataclass(frozen=True)
class _Comparison:
    """The verdict of `xb compare` on whether a run's curves agree with those of the first run."""

    run: ReportedRun
    verdict: Verdict


# A diverged run may hold any number, and what overflows is drawn as a gap.
@np.errstate(over="ignore")
def render_page(runs: Sequence[ReportedRun], sample_bytes: int) -> str:
    """Return the HTML page about `runs`, with up to `sample_bytes` of their generated images and videos in it."""
    folder = resources.files("xbackend.templates") / "report"
    layouts = collect_layouts(runs)
    drawn_layouts = dict(itertools.islice(layouts.items(), _MAX_LAYOUTS))

    return _load_template(folder).render(
        runs=runs,
        creation_time=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        style=_read_asset(folder / "page.css"),
        script=_read_asset(folder / "page.js"),
        summaries=[summarize_run(run) for run in runs],
        frame=FRAME,
        metric_charts=draw_metric_charts(runs),
        difference_charts=draw_difference_charts(runs),
        comparisons=_compare_with_first_run(runs),
        jobs=compare_jobs(runs),
        gallery=build_gallery(runs, sample_bytes),
        layouts=drawn_layouts,
        omitted_layout_count=len(layouts) - len(drawn_layouts),
        max_ranks_per_layout=_MAX_RANKS // max(len(drawn_layouts), 1),
        max_events_per_run=max(_MAX_EVENTS // len(runs), _MIN_EVENTS_PER_RUN),
    )


def _load_template(folder: Traversable) -> jinja2.Template:
    """Load the page's template, with automatic HTML escaping, and with undefined variables as errors."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(str(folder)),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters["with_commas"] = "{:,}".format
    return environment.get_template("page.html.j2")


def _read_asset(file: Traversable) -> _InlineAsset:
    text = file.read_text(encoding="utf-8")
    digest = hashlib.sha256(text.encode()).digest()
    return _InlineAsset(text, base64.b64encode(digest).decode())


def _compare_with_first_run(runs: Sequence[ReportedRun]) -> list[_Comparison]:
    """Compare the curves of each later run with those of the first."""
    # A verdict calls the curves by their names, which must be those that the page gives the runs.
    baseline = replace(runs[0].curves, name=runs[0].name)
    comparisons = []
    for run in runs[1:]:
        curves = replace(run.curves, name=run.name)
        comparisons.append(_Comparison(run, compare_curves(baseline, curves, None)))
    return comparisons
