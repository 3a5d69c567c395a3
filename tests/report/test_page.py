"""The page shows real, unfinished, damaged and differing runs, and neither runs their text nor shows their secrets."""

import os
from pathlib import Path

import pytest

from tests.checkpoint.runs import train
from tests.jobs import column, write_job
from tests.report.html_tree import chart_points, parse_html, report_page, summary_rows
from tests.report.runs import HOSTILE, HOSTILE_NAME, event, start, update, write_hostile_runs, write_run


def test_a_real_run_that_was_resumed_on_another_layout(xb):
    write_job()
    train(xb)
    train(xb, "train.steps=5", "parallel.tp=2", devices=2)
    page = report_page(xb, "run")

    (losses,) = chart_points(page, "Loss")
    assert [step for step, _ in losses] == [1, 2, 3, 4, 5]
    assert [loss for _, loss in losses] == pytest.approx(column("loss"), rel=1e-4)
    for title in ("Gradient norm", "Learning rate", "Throughput, tokens", "Peak memory"):
        assert len(chart_points(page, title)[0]) == 5

    (summary,) = summary_rows(page)
    assert summary["State"] == "finished"
    assert summary["Updates"] == "5 of 5"
    assert summary["Restarts"] == "1"

    first_layout, second_layout = page.find_all("div", "layout")
    assert "from update 1" in first_layout.text
    assert "from update 4" in second_layout.text
    assert second_layout.find_all("table", "node")[0].rows() == [["rank", "0", "1"], ["tp", "0", "1"]]


def test_hostile_text_stays_text_and_nothing_is_fetched(xb):
    page = report_page(xb, *write_hostile_runs())

    for tag in ("script", "style", "img", "video"):
        assert len(page.find_all(tag)) == 1
    for element in page.find_all():
        for name, value in element.attributes.items():
            assert not name.startswith("on")
            if name in ("src", "href"):
                assert value.startswith(("data:", "#"))

    assert [caption.text for caption in page.find_all("figcaption", "prompt")] == [HOSTILE, "A cat. 猫"]
    assert [row["Run"] for row in summary_rows(page)] == [HOSTILE_NAME, "caf\\xe9"]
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
    rows = parse_html(html).section("differences").rows()
    assert ["model.config.eos_token_id", "7", "not set"] in rows
    assert ["env.NCCL_ALGO", '"Ring"', "not set"] in rows
    assert "last line" in html


def test_a_run_in_progress_and_one_that_has_only_begun(xb):
    running = write_run(events=[start()])
    with (running / "metrics.jsonl").open("a") as file:
        file.write('{"step": 6, "lo')
    with (running / "events.jsonl").open("a") as file:
        file.write('{"time": "20')
    torn = write_run("torn", metrics=[])
    (torn / "metrics.jsonl").write_text('{"step": 1, "lo')
    begun = write_run("begun")
    (begun / "metrics.jsonl").unlink()

    page = report_page(xb, running, torn, begun)

    summaries = summary_rows(page)
    assert [row["Updates"] for row in summaries] == ["5 of 5", "0 of 5", "0 of 5"]
    assert summaries[0]["State"] == "running, or killed"
    assert page.find_all("p", "note") == []
    assert "No update has been made" in report_page(xb, begun).text


def test_missing_and_damaged_files_get_a_note(xb):
    parallel = {"tp": 2, "pp": 1, "cp": 1, "zero": 0, "engine": "mesh"}
    run = write_run(parallel=parallel, cluster={"nodes": 2, "devices_per_node": 2})
    metrics = run / "metrics.jsonl"
    metrics.write_bytes(metrics.read_bytes().replace(b'{"step": 3', b"\xff\0"))
    (run / "events.jsonl").unlink()
    other = write_run("other")
    (other / "job.resolved.toml").write_text("[")

    page = report_page(xb, run, other)

    metrics_note, events_note, job_note = page.find_all("p", "note")
    assert "from line 3" in metrics_note.text
    assert "events.jsonl" in events_note.text
    assert "job.resolved.toml" in job_note.text
    losses = chart_points(page, "Loss")[0]
    assert [step for step, _ in losses] == [1, 2, 4, 5]
    assert "mesh, dp 2, tp 2, zero 0" in page.section("layout").text


def test_the_restart_table_shows_kills_and_merges_skips(xb):
    skips = [event("skip", step, "not finite") for step in (1, 2, 3)]
    unknown_records = [event("eclipse", 1), {"event": ["start"]}, []]
    events = [
        start(),
        *skips,
        *unknown_records,
        event("damage", 2, "step-3"),
        start(2),
        event("failure", None, "rank 1 failed:\nstack"),
        start(2),
        event("stop", 4, "SIGTERM", more=1),
    ]
    write_run(events=events)
    page = report_page(xb, "run")

    _, *rows = page.section("restarts").rows()
    assert [(kind, step) for _, kind, step, _ in rows] == [
        ("start", "0"),
        ("skip", "1 to 3"),
        ("killed", ""),
        ("damage", "2"),
        ("start", "2"),
        ("failure", ""),
        ("start", "2"),
        ("stop", "4"),
    ]
    (summary,) = summary_rows(page)
    assert summary["State"] == "stopped"
    assert summary["Restarts"] == "2"
    assert len(page.find_all("div", "layout")) == 1
    assert len(page.chart("Loss").paths("restarts")) == 1


def test_a_run_that_fails_over_and_over_shows_its_first_and_last_events(xb):
    events = []
    for step in range(1000):
        events += [start(step), event("failure", step, f"failure {step}")]
    write_run(events=events)

    rows = report_page(xb, "run").section("restarts").rows()

    assert len(rows) == 402
    assert rows[2][-1] == "failure 0"
    assert rows[-1][-1] == "failure 999"
    assert ["1,600 more events, in events.jsonl"] in rows


def test_runs_differ_in_their_keys_and_curves(xb):
    write_run("a/run", optimizer={"lr": 0.1, "eps": 1e-8})
    later_updates = [update(step, loss=1.5 + 4 / step) for step in range(4, 8)]
    write_run("b/run", later_updates, optimizer={"lr": 0.2, "eps": 1e-8}, lora={"rank": 4}, output={"dir": "b"})

    page = report_page(xb, "a/run", "b/run/metrics.jsonl", "./b/../a/run")

    assert page.section("differences").rows() == [
        ["Job key", "a/run", "b/run"],
        ["optimizer.lr", "0.1", "0.2"],
        ["lora.rank", "not set", "4"],
    ]
    assert chart_points(page, "Loss, minus that of a/run") == [[(4, 0.5), (5, 0.5)]]
    assert page.find_all("span", "bad")[0].text == "the loss departs at update 4, by 25.00%."


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("missing", "missing: No such file"),
        ("runs", "Did you mean runs/one?"),
        ("empty", "empty is not a run's folder"),
        ("runs/one/job.resolved.toml", "expected an object"),
    ],
)
def test_a_path_that_is_not_a_run_is_rejected(xb, path, message):
    write_run("runs/one")
    Path("empty").mkdir()
    result = xb("report", "runs/one", path)
    assert result.status == 2, result.err
    assert result.out == ""
    assert message in result.err
