"""Where `xb report` writes its page, and what it refuses to replace."""

import os
import sys
from pathlib import Path

import pytest

from tests.report.html_tree import parse_html, summary_rows
from tests.report.runs import write_run


def test_a_report_replaces_an_earlier_one(xb):
    write_run()
    for _ in range(2):
        result = xb("report", "run", "--output", "pages/run.html")
        assert result.status == 0, result.err
        assert result.out == ""
    assert os.listdir("pages") == ["run.html"]


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("run/metrics.jsonl", "is not a report"),
        ("run", "is a folder"),
        ("run/metrics.jsonl/page.html", "cannot write"),
        ("/dev/full", "No space left"),
    ],
)
def test_a_report_replaces_nothing_else(xb, target, message):
    metrics = write_run() / "metrics.jsonl"
    content_before = metrics.read_bytes()

    result = xb("report", "run", "--output", target)

    assert result.status == 2, result.err
    assert message in result.err
    assert metrics.read_bytes() == content_before


def test_a_terminal_gets_a_file(xb, monkeypatch):
    write_run()
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)

    result = xb("report", "run")

    assert result.out == ""
    assert "wrote report.html" in result.err
    page = parse_html(Path("report.html").read_text())
    assert summary_rows(page)[0]["Run"] == "run"
