"""The last check of `xb doctor`: trains a tiny Llama by running `xb train` in a subprocess, once for each engine.

All runs share one output folder, so each engine resumes from the checkpoint of the previous one.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import tomlkit

from xbackend.errors import RunError
from xbackend.job.engine_spec import engine_names
from xbackend.ranks import without_launcher
from xbackend.rundir.folder import RunFolder
from xbackend.spec.diagnosis import Diagnosis

_JsonObject = dict[str, Any]

_UPDATES_PER_RUN = 2
_RUN_TIMEOUT_SECONDS = 600
_STDERR_LINES_SHOWN = 12
_TOY_JOB = {
    "model": {
        "family": "llama",
        "config": {
            "vocab_size": 256,
            "hidden_size": 64,
            "intermediate_size": 128,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
        },
    },
    "data": {"path": "builtin:rehearsal", "tokenizer": "bytes", "seq_len": 32, "cache": "cache"},
    "train": {"micro_batch_size": 2, "accumulation_steps": 2},
    "optimizer": {"lr": 3e-3},
    # Saving after every update tests both kinds of save: the last one blocks, and the others run in the background.
    "checkpoint": {"every_steps": 1},
    "backend": {"timeout_seconds": 120, "connect_timeout_seconds": 120},
}


def check_training(platform: str, *, emulate: bool, devices: int, variables: Mapping[str, str]) -> Iterator[Diagnosis]:
    """Train the toy job under each engine in turn, and yield a diagnosis for each engine.

    The runs use `devices` of this machine and the environment `variables`. A launcher's other machines take no part.
    """
    with tempfile.TemporaryDirectory(prefix="xb-doctor-") as temporary:
        job = Path(temporary, "toy.toml")
        job.write_text(tomlkit.dumps(_TOY_JOB), encoding="utf-8")
        folder = RunFolder(Path(temporary, "run"))
        command = ["train", str(job), "--output", str(folder.path), "--platform", platform, "--devices", str(devices)]
        if emulate:
            command.append("--emulate")

        saved_step = 0
        for engine in engine_names():
            subject = f"{engine} training"
            last_step = saved_step + _UPDATES_PER_RUN
            settings = ["--set", f"parallel.engine={engine}", "--set", f"train.steps={last_step}"]
            try:
                _run_xb([*command, *settings], without_launcher(variables))
            except RunError as error:
                yield Diagnosis("error", subject, str(error))
                # A failed run may leave a broken folder, which must not make the next engine fail too.
                shutil.rmtree(folder.path, ignore_errors=True)
                saved_step = 0
            else:
                yield _check_resume_and_loss(subject, folder, saved_step)
                saved_step = last_step


def _run_xb(arguments: list[str], variables: Mapping[str, str]) -> None:
    """Run `xb` in a new process, and raise RunError with its last lines if it fails."""
    command = [sys.executable, "-P", "-m", "xbackend", *arguments]
    try:
        result = subprocess.run(
            command,
            env=variables,
            capture_output=True,
            errors="replace",
            timeout=_RUN_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise RunError(f"`xb train` did not finish a toy job within {_RUN_TIMEOUT_SECONDS} s") from None
    if result.returncode:
        last_lines = result.stderr.strip().splitlines()[-_STDERR_LINES_SHOWN:]
        raise RunError("\n".join([f"`xb train` ends a toy job with status {result.returncode}:", *last_lines]))


def _check_resume_and_loss(subject: str, folder: RunFolder, saved_step: int) -> Diagnosis:
    """Check that a run which exited cleanly resumed after update `saved_step`, and that its loss fell.

    A `saved_step` of 0 means that there was no checkpoint. The losses span all the runs in `folder` so far.
    """
    starts = [event for event in _read_json_lines(folder.events) if event["event"] == "start"]
    start_step = starts[-1]["step"]
    if start_step != saved_step:
        return Diagnosis("error", subject, f"began after update {start_step}, though update {saved_step} was saved")

    losses = [update["loss"] for update in _read_json_lines(folder.metrics)]
    progress = f"the loss went from {losses[0]:.3f} to {losses[-1]:.3f} in {len(losses)} updates"
    if not losses[-1] < losses[0]:
        return Diagnosis("error", subject, f"does not learn: {progress}")
    if saved_step:
        return Diagnosis("ok", subject, f"resumed, trained and saved: {progress}")
    return Diagnosis("ok", subject, f"trained and saved: {progress}")


def _read_json_lines(path: Path) -> list[_JsonObject]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
