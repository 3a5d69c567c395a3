import base64
import math
import os
import sys
from pathlib import Path

import pytest

from tests.checkpoint.runs import train
from tests.jobs import column, write_job
from tests.report.runs import (
    HOSTILE,
    HOSTILE_NAME,
    event,
    parse,
    report,
    start,
    update,
    write_hostile_runs,
    write_run,
    write_sample,
)


def summary(page):
    headings, *rows = page.section("summary").rows()
    return [dict(zip(headings, row, strict=True)) for row in rows]


def points(page, title):
    return [[(reading[1], reading[3]) for reading in line] for line in page.chart(title).readings()]


def test_a_real_run_that_was_resumed_on_another_layout(xb):
    write_job()
    train(xb)
    train(xb, "train.steps=5", "parallel.tp=2", devices=2)
    page = report(xb, "run")
    (losses,) = points(page, "Loss")
    assert [step for step, _ in losses] == [1, 2, 3, 4, 5]
    assert [loss for _, loss in losses] == pytest.approx(column("loss"), rel=1e-4)
    for title in ("Gradient norm", "Learning rate", "Throughput, tokens", "Peak memory"):
        assert len(points(page, title)[0]) == 5
    assert summary(page)[0].items() >= {"State": "finished", "Updates": "5 of 5", "Restarts": "1"}.items()
    first, second = page.all("div", "layout")
    assert ("from update 1" in first.text, "from update 4" in second.text) == (True, True)
    assert second.all("table", "node")[0].rows() == [["rank", "0", "1"], ["tp", "0", "1"]]


def test_hostile_text_stays_text_and_nothing_is_fetched(xb):
    page = report(xb, *write_hostile_runs())
    assert [len(page.all(tag)) for tag in ("script", "style", "img", "video")] == [1, 1, 1, 1]
    attributes = [pair for element in page.all() for pair in element.attributes.items()]
    assert not [name for name, _ in attributes if name.startswith("on")]
    assert all(value.startswith(("data:", "#")) for name, value in attributes if name in ("src", "href"))
    assert [caption.text for caption in page.all("figcaption", "prompt")] == [HOSTILE, "A cat. 猫"]
    assert [row["Run"] for row in summary(page)] == [HOSTILE_NAME, "caf\\xe9"]
    assert page.section("restarts").text.count(HOSTILE) == 2
    assert "\\ud800 red\ufffd" in page.section("restarts").text


def test_secrets_stay_out(xb):
    os.environ["WANDB_API_KEY"] = "from-the-shell"
    stack = "x\n" * 1500 + "401 for from-the-shell and from-the-job, with --hf-token on-a-line\nlast line"
    write_run(
        events=[start(), event("failure", 1, stack)],
        env={"HF_TOKEN": "from-the-job", "PROXY": "http://me:in-an-address@proxy", "NCCL_ALGO": "Ring"},
        model={"config": {"auth_token": "in-a-config", "eos_token_id": 7}},
    )
    html = xb("report", "run", write_run("other")).out
    for secret in ("from-the-shell", "from-the-job", "on-a-line", "in-an-address", "in-a-config"):
        assert secret not in html
    rows = parse(html).section("differences").rows()
    assert ["model.config.eos_token_id", "7", "not set"] in rows
    assert ["env.NCCL_ALGO", '"Ring"', "not set"] in rows
    assert "last line" in html


def test_a_long_run_gives_a_small_page_that_keeps_its_spikes(xb):
    odd = {31_337: 90.0, 40_001: 0.01, 45_000: None}
    write_run(metrics=({"step": step, "loss": odd.get(step, 2.0)} for step in range(1, 60_001)))
    html = xb("report", "run").out
    chart = parse(html).chart("Loss")
    (readings,) = chart.readings()
    assert len(html) < 50_000
    assert [reading[5:] for reading in readings if reading[5] > 2] == [[90, 31_337]]
    assert min(reading[4] for reading in readings) == 0.01
    heights = {float(point.split(",")[1]) for point in chart.all("path", "band")[0].attributes["d"][1:-1].split()}
    assert (len(heights), max(heights) - min(heights) > 190) == (3, True)
    assert chart.all("path", "gaps")[0].attributes["d"].count("M") == 1


@pytest.mark.parametrize(
    "losses",
    [[2.0], [None], [0.0, 0.0], [None, 2.0, math.nan, math.inf, 1.0], [1e308, -1e308], [5e-324, 1e308], [1, 1 + 1e-15]],
    ids=str,
)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_any_values_are_drawn_inside_the_chart(xb, losses):
    write_run(metrics=[update(step, loss=loss, grad_norm=None, note="text") for step, loss in enumerate(losses, 1)])
    write_run("other", metrics=[update(step, loss=-1e308) for step in (1, 2)])
    assert len(report(xb, "run", "other").chart("Loss").readings()) == 2
    dots = [path.attributes["d"] for path in report(xb, "run").chart("Loss").all("path", "dots")]
    places = [tuple(map(float, dot.removesuffix("h0").split(","))) for dot in "".join(dots).split("M")[1:]]
    assert len(places) == sum(loss is not None and math.isfinite(loss) for loss in losses)
    assert all(58 <= x <= 540 and 12 <= y <= 226 for x, y in places)


def test_a_point_lies_at_its_ticks(xb):
    write_run(metrics=[update(1, loss=1000.0), update(2, loss=10.0), update(3, loss=1.0)])
    chart = report(xb, "run").chart("Loss")
    x, y = ({label.text: label.attributes[axis] for label in chart.all("text", axis)} for axis in "xy")
    assert chart.all("path", "mean")[0].attributes["d"] == f"M{x['1']},{y['1k']} {x['2']},{y['10']} {x['3']},{y['1']}"


def test_a_run_in_progress_and_one_that_has_only_begun(xb):
    with (write_run(events=[start()]) / "metrics.jsonl").open("a") as file:
        file.write('{"step": 6, "lo')
    with Path("run/events.jsonl").open("a") as file:
        file.write('{"time": "20')
    (write_run("torn", metrics=[]) / "metrics.jsonl").write_text('{"step": 1, "lo')
    (write_run("begun") / "metrics.jsonl").unlink()
    page = report(xb, "run", "torn", "begun")
    assert [row["Updates"] for row in summary(page)] == ["5 of 5", "0 of 5", "0 of 5"]
    assert (summary(page)[0]["State"], page.all("p", "note")) == ("running, or killed", [])
    assert "No update has been made" in report(xb, "begun").text


def test_what_is_missing_or_damaged_is_said(xb):
    sizes = {"tp": 2, "pp": 1, "cp": 1, "zero": 0, "engine": "mesh"}
    metrics = write_run(parallel=sizes, cluster={"nodes": 2, "devices_per_node": 2}) / "metrics.jsonl"
    metrics.write_bytes(metrics.read_bytes().replace(b'{"step": 3', b"\xff\0"))
    Path("run/events.jsonl").unlink()
    (write_run("other") / "job.resolved.toml").write_text("[")
    page = report(xb, "run", "other")
    damaged, events, job = (note.text for note in page.all("p", "note"))
    assert ("from line 3" in damaged, "events.jsonl" in events, "job.resolved.toml" in job) == (True, True, True)
    assert [step for step, _ in points(page, "Loss")[0]] == [1, 2, 4, 5]
    assert "mesh, dp 2, tp 2, zero 0" in page.section("layout").text


def test_restarts_name_a_kill_and_join_skips(xb):
    skips = [event("skip", step, "not finite") for step in (1, 2, 3)]
    strange = [event("eclipse", 1), {"event": ["start"]}, []]
    ending = [event("failure", None, "rank 1 failed:\nstack"), start(2), event("stop", 4, "SIGTERM", more=1)]
    write_run(events=[start(), *skips, *strange, event("damage", 2, "step-3"), start(2), *ending])
    page = report(xb, "run")
    assert [row[1:3] for row in page.section("restarts").rows()[1:]] == [
        *(["start", "0"], ["skip", "1 to 3"], ["killed", ""], ["damage", "2"]),
        *(["start", "2"], ["failure", ""], ["start", "2"], ["stop", "4"]),
    ]
    assert summary(page)[0].items() >= {"State": "stopped", "Restarts": "2"}.items()
    assert len(page.all("div", "layout")) == len(page.chart("Loss").all("path", "restarts")) == 1


def test_a_run_that_fails_over_and_over_shows_its_first_and_last_events(xb):
    write_run(events=[one for n in range(1000) for one in (start(n), event("failure", n, f"failure {n}"))])
    rows = report(xb, "run").section("restarts").rows()
    assert (len(rows), rows[2][3], rows[-1][3]) == (402, "failure 0", "failure 999")
    assert ["1,600 more events, in events.jsonl"] in rows


def test_runs_differ_in_their_keys_and_curves(xb):
    write_run("a/run", optimizer={"lr": 0.1, "eps": 1e-8})
    later = [update(step, loss=1.5 + 4 / step) for step in range(4, 8)]
    write_run("b/run", later, optimizer={"lr": 0.2, "eps": 1e-8}, lora={"rank": 4}, output={"dir": "b"})
    page = report(xb, "a/run", "b/run/metrics.jsonl", "./b/../a/run")
    assert page.section("differences").rows() == [
        ["Job key", "a/run", "b/run"],
        ["optimizer.lr", "0.1", "0.2"],
        ["lora.rank", "not set", "4"],
    ]
    assert points(page, "Loss, minus that of a/run") == [[(4, 0.5), (5, 0.5)]]
    assert page.all("span", "bad")[0].text == "the loss departs at update 4, by 25.00%."


def test_samples_are_embedded_under_their_prompts(xb):
    write_run(sample={"prompts": ["one", "two"]})
    files = [write_sample("run", 0), write_sample("run", 5), write_sample("run", 5, 2, frames=4)]
    write_sample("run", 5, 10, side=400)
    write_sample("run", 6).write_text("no image")
    write_sample("run", 6, 2, frames=4).write_text("no video")
    samples = report(xb, "run").section("samples")
    assert [x.text for x in samples.all("figcaption")] == [
        *("one", "update 0", "update 5", "two", "update 5", "Sample 10", "update 5")
    ]
    *small, large = (x.attributes["src"] for x in samples.all() if "src" in x.attributes)
    assert [base64.b64decode(address.partition(",")[2]) for address in small] == [x.read_bytes() for x in files]
    assert large.startswith("data:image/jpeg")
    assert "2 could not be read" in samples.text


def test_a_sample_keeps_the_prompt_that_it_was_made_from(xb):
    write_run(sample={"prompts": ["new"]})
    (write_sample("run", 5).parent / "prompts.json").write_text('["old"]')
    write_sample("run", 9).parent.rename("run/samples/step-9.2")
    captions = report(xb, "run").section("samples").all("figcaption")
    assert [caption.text for caption in captions] == ["old", "update 5", "new", "update 9"]


def test_the_samples_that_fit_are_the_last_the_first_and_the_middle(xb):
    write_run()
    for step in range(9):
        write_sample("run", step, frames=2).write_bytes(b"\0\0\0\0ftyp" + bytes(220_000))
    html = xb("report", "run", "--samples-mb", 1).out
    samples = parse(html).section("samples")
    assert [x.text for x in samples.all("figcaption")[1:]] == ["update 0", "update 4", "update 8"]
    assert (len(html) < 1_000_000, "3 of 9 are shown" in samples.text) == (True, True)


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("missing", "missing: No such file"),
        ("runs", "Did you mean runs/one?"),
        ("empty", "empty is no run's folder"),
        ("runs/one/job.resolved.toml", "expected an object"),
    ],
)
def test_what_is_no_run_is_bad_input(xb, path, message):
    write_run("runs/one")
    Path("empty").mkdir()
    result = xb("report", "runs/one", path)
    assert (result.status, result.out, message in result.err) == (2, "", True), result.err


def test_a_report_replaces_only_a_report(xb):
    write_run()
    for _ in range(2):
        result = xb("report", "run", "--output", "pages/run.html")
        assert (result.status, result.out) == (0, "")
    assert os.listdir("pages") == ["run.html"]
    before = Path("run/metrics.jsonl").read_bytes()
    for target, message in (
        ("run/metrics.jsonl", "is no report"),
        ("run", "is a folder"),
        ("run/metrics.jsonl/page.html", "cannot write"),
        ("/dev/full", "No space left"),
    ):
        result = xb("report", "run", "--output", target)
        assert (result.status, message in result.err) == (2, True), result.err
    assert Path("run/metrics.jsonl").read_bytes() == before


def test_a_terminal_gets_a_file(xb, monkeypatch):
    write_run()
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    result = xb("report", "run")
    assert (result.out, "wrote report.html" in result.err) == ("", True)
    assert summary(parse(Path("report.html").read_text()))[0]["Run"] == "run"
