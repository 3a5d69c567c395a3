"""Helpers that write runs' folders as training leaves them."""

import json
from pathlib import Path

import numpy as np
import tomlkit

from xbackend.data.media.write import write_media

#: This text would run a script if a page did not escape it.
HOSTILE = """</script></title><img src=x onerror="window.hacked=1"><script>window.hacked=1</script>'" {{7*7}} &amp;"""
#: The same for a folder's name, which cannot have a slash.
HOSTILE_NAME = """"'><img src=x onerror=window.hacked=1>"""
FRAMES_PER_SECOND = 8


def event(kind, step=None, message="", **details):
    """Return a record of `events.jsonl`."""
    return {"time": "2026-01-02T03:04:05+00:00", "event": kind, "step": step, "message": message, **details}


def start(step=0, message="started", **layout):
    """Return the record of a start on two data-parallel ranks. `layout` overrides parts of that layout."""
    default = {"engine": "megatron", "nodes": 1, "devices_per_node": 2, "dp": 2, "tp": 1, "pp": 1, "cp": 1, "zero": 1}
    return event("start", step, message, layout=default | layout, platform="cuda", emulated=True, device="CPU")


def update(step, **metrics):
    """Return a record of `metrics.jsonl` with a falling loss. `metrics` overrides or adds fields."""
    return {
        "step": step,
        "loss": 1 + 4 / step,
        "grad_norm": 1.0,
        "lr": 1e-3,
        "tokens_per_second": 5000.0,
        "peak_memory_bytes": 3 * 2**30,
        **metrics,
    }


def write_run(name="run", metrics=None, events=None, **tables):
    """Write and return the folder of a run, by default one that finished 5 updates. `tables` go into its job."""
    if metrics is None:
        metrics = [update(step) for step in range(1, 6)]
    if events is None:
        events = [start(), event("finish", 5)]
    job = {"model": {"family": "llama"}, "train": {"steps": 5, "precision": "fp32"}, "output": {"dir": "run"}}

    folder = Path(name)
    folder.mkdir(parents=True)
    (folder / "job.resolved.toml").write_text(tomlkit.dumps(job | tables), encoding="utf-8")
    _write_json_lines(folder / "metrics.jsonl", metrics)
    _write_json_lines(folder / "events.jsonl", events)
    return folder


def _write_json_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def write_sample(folder, step, prompt_number=1, *, frames=1, side=32):
    """Write and return a generated image of noise, or a video if it has several frames."""
    ending = "mp4" if frames > 1 else "png"
    path = Path(folder, "samples", f"step-{step:08}", f"{prompt_number}.{ending}")
    pixels = np.random.default_rng(step).integers(0, 256, (frames, side, side, 3), np.uint8)
    write_media(path, pixels, FRAMES_PER_SECOND)
    return path


def write_hostile_runs():
    """Write and return two runs: one with markup in every text that a page shows, and one with broken text."""
    hostile_start = start(message=HOSTILE, engine=HOSTILE) | {"device": HOSTILE}
    with_markup = write_run(
        HOSTILE_NAME,
        events=[hostile_start, event("failure", 5, f"x\n{HOSTILE}")],
        sample={"prompts": [HOSTILE, "A cat. 猫"]},
        model={"family": HOSTILE, "config": {HOSTILE: HOSTILE}},
    )
    write_sample(with_markup, step=5, prompt_number=1)
    write_sample(with_markup, step=5, prompt_number=2, frames=8)

    with_broken_text = write_run("caf\udce9", events=[start(message="\ud800 \x1b[31mred\0")])
    return with_markup, with_broken_text
