"""The progress of a run, as a log and a terminal show it."""

import io
import sys

from xbackend.training.progress import open_progress_display

METRICS = {
    "loss": 2.5,
    "grad_norm": 1.0,
    "lr": 1e-4,
    "step_seconds": 30.0,
    "tokens_per_second": 12345.0,
    "mfu": 0.4,
    "peak_memory_bytes": 2**31,
}


class Terminal(io.StringIO):
    def isatty(self):
        return True


def show_five_updates(monkeypatch, stream):
    """Report five updates, of which the last has overflowed and was evaluated. Return what `stream` was sent."""
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setenv("TERM", "xterm")
    with open_progress_display(steps=5, log_every=3) as record:
        for step in range(1, 5):
            record(METRICS | {"step": step})
        record(METRICS | {"step": 5, "grad_norm": None, "loss_scale": 1024.0, "eval_loss": 2.25})
    return stream.getvalue()


def test_a_log_gets_plain_lines(monkeypatch):
    assert show_five_updates(monkeypatch, io.StringIO()).splitlines() == [
        "step 1/5  loss 2.5000  grad 1.000  lr 1.00e-04  12,345 tokens/s  MFU 40.0%  2.00 GiB  0:02:00 left",
        "step 3/5  loss 2.5000  grad 1.000  lr 1.00e-04  12,345 tokens/s  MFU 40.0%  2.00 GiB  0:01:00 left",
        "step 5/5  loss 2.5000  skipped: overflow at loss scale 1024  lr 1.00e-04  "
        "12,345 tokens/s  MFU 40.0%  2.00 GiB  0:00:00 left",
        "step 5/5  validation loss 2.2500",
    ]


def test_a_terminal_is_redrawn_at_every_update(monkeypatch):
    output = show_five_updates(monkeypatch, Terminal())
    assert all(f"step {step}/5" in output for step in range(1, 6))
    assert "\x1b[2K" in output
