"""Charts stay small for long runs, keep every spike, and draw any value inside their frame."""

import math
import re

import pytest

from tests.report.html_tree import parse_html, report_page
from tests.report.runs import update, write_run


def points_of(path):
    """Return the x and the y of each point in the drawing commands of an SVG path."""
    return [(float(x), float(y)) for x, y in re.findall(r"([^M ,]+),([^hZ ]+)", path)]


def test_a_long_run_gives_a_small_page_that_keeps_its_spikes(xb):
    unusual_losses = {31_337: 90.0, 40_001: 0.01, 45_000: None}
    write_run(metrics=({"step": step, "loss": unusual_losses.get(step, 2.0)} for step in range(1, 60_001)))
    html = xb("report", "run").out
    assert len(html) < 50_000

    chart = parse_html(html).chart("Loss")
    (readings,) = chart.readings()
    spikes = [(reading.highest, reading.step_of_highest) for reading in readings if reading.highest > 2]
    assert spikes == [(90, 31_337)]
    assert min(reading.lowest for reading in readings) == 0.01

    band_heights = {y for _, y in points_of(chart.paths("band")[0])}
    assert len(band_heights) == 3
    assert max(band_heights) - min(band_heights) > 190
    assert chart.paths("gaps")[0].count("M") == 1


@pytest.mark.parametrize(
    "losses",
    [[2.0], [None], [0.0, 0.0], [None, 2.0, math.nan, math.inf, 1.0], [1e308, -1e308], [5e-324, 1e308], [1, 1 + 1e-15]],
    ids=str,
)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_any_values_are_drawn_inside_the_chart(xb, losses):
    write_run(metrics=[update(step, loss=loss, grad_norm=None, note="text") for step, loss in enumerate(losses, 1)])
    write_run("other", metrics=[update(step, loss=-1e308) for step in (1, 2)])
    assert len(report_page(xb, "run", "other").chart("Loss").readings()) == 2

    chart = report_page(xb, "run").chart("Loss")
    dots = points_of("".join(chart.paths("dots")))
    finite_losses = [loss for loss in losses if loss is not None and math.isfinite(loss)]
    assert len(dots) == len(finite_losses)
    for x, y in dots:
        assert 58 <= x <= 540
        assert 12 <= y <= 226


def test_a_point_lies_at_its_ticks(xb):
    write_run(metrics=[update(1, loss=1000.0), update(2, loss=10.0), update(3, loss=1.0)])
    chart = report_page(xb, "run").chart("Loss")

    x_of = {label.text: label.attributes["x"] for label in chart.find_all("text", "x")}
    y_of = {label.text: label.attributes["y"] for label in chart.find_all("text", "y")}
    assert chart.paths("mean")[0] == f"M{x_of['1']},{y_of['1k']} {x_of['2']},{y_of['10']} {x_of['3']},{y_of['1']}"
