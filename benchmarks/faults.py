"""The fault campaign: runs are struck at seeded random moments, and each must end bit for bit like an unbroken one."""

import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from benchmarks.runs import command_line, read_metrics, write_job
from xbackend.faults.heartbeat import read_heartbeats
from xbackend.faults.outcome import STOPPED

LAYOUTS: dict[str, dict[str, dict[str, Any]]] = {
    "megatron tp 2": {"parallel": {"engine": "megatron", "tp": 2}},
    "deepspeed zero 3": {"parallel": {"engine": "deepspeed", "zero": 3}},
    "mesh zero 3": {"parallel": {"engine": "mesh", "zero": 3}, "checkpoint": {"background": False}},
    "megatron dp 2, fp16": {
        "parallel": {"engine": "megatron"},
        "train": {"precision": "fp16", "loss_scale": 2.0**20, "loss_scale_window": 7},
        "checkpoint": {"background": False},
    },
    "deepspeed pp 2, bf16": {"parallel": {"engine": "deepspeed", "pp": 2}, "train": {"precision": "bf16"}},
    "mesh tp 2, LoRA": {"parallel": {"engine": "mesh", "tp": 2}, "lora": {"rank": 4, "dropout": 0.1}},
}
#: What is struck, and with which signal. All but the last are kills.
BLOWS = {
    "one rank killed": signal.SIGKILL,
    "one rank frozen": signal.SIGSTOP,
    "every process killed": signal.SIGKILL,
    "the command killed": signal.SIGKILL,
    "the command asked to stop": signal.SIGTERM,
}
MOMENTS = ("at any moment", "in a save", "while starting")
_UPDATES_PER_BLOW, _RANKS, _RUN_SECONDS, _POLL_SECONDS = 6, 2, 900, 0.001
_EXACT = ("step", "loss", "grad_norm", "lr", "loss_scale", "eval_loss")

#: Runs `xb train` on a job, tells the saboteur the command's process if it has one, and returns the exit status.
Launch = Callable[[Path, Path, "Saboteur"], int]


def job_for(layout: str, blows: int) -> dict[str, Any]:
    """With dropout, an average, evaluations and one kept checkpoint, which a careless resume would spoil."""
    config = {"model_type": "gpt2", "vocab_size": 259, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 32}
    tables: dict[str, dict[str, Any]] = {
        "model": {"config": config | {"bos_token_id": 0, "eos_token_id": 0}},
        "data": {"path": "builtin:rehearsal", "tokenizer": "bytes", "seq_len": 32, "split": [9, 1]},
        "train": {"steps": _UPDATES_PER_BLOW * (blows + 2), "global_batch_size": 4, "micro_batch_size": 2},
        "optimizer": {"lr": 3e-3},
        "schedule": {"kind": "cosine", "warmup_steps": 4},
        "ema": {},
        "eval": {"every_steps": 5, "max_samples": 4},
        "checkpoint": {"every_steps": 3, "keep": 1},
        "cluster": {"devices_per_node": _RANKS, "max_restarts": blows},
        "backend": {"timeout_seconds": 20},
    }
    return tables | {name: tables.get(name, {}) | own for name, own in LAYOUTS[layout].items()}


@dataclass
class Saboteur:
    """The seed decides each blow's kind, rank, update and delay. Where exactly it lands is up to the scheduler."""

    run: Path
    seed: str
    blows: Sequence[tuple[str, str]]
    command: int | None = None
    landed: Counter[str] = field(default_factory=Counter)
    done: threading.Event = field(default_factory=threading.Event)
    struck: set[int] = field(default_factory=set)
    starts: int = 0

    def work(self) -> None:
        chance = random.Random(self.seed)
        for number, (blow, moment) in enumerate(self.blows):
            self._strike(blow, moment, number * _UPDATES_PER_BLOW + chance.randint(1, _UPDATES_PER_BLOW), chance)

    def _strike(self, blow: str, moment: str, update: int, chance: random.Random) -> None:
        rank, share = chance.randrange(_RANKS), chance.random()
        self._until(lambda: len(self._ranks()) == _RANKS)
        ranks = self._ranks()
        if moment != "while starting":
            self._until(lambda: self._is_training() and self._updates() >= update)
        if moment == "in a save":
            self._until(self._is_saving)
        if self.done.wait(share * {"while starting": 0.3, "in a save": 0.02}.get(moment, 0.1)):
            return
        command = [self.command] if self.command else []
        everyone = [*command, *(child.pid for own in command for child in psutil.Process(own).children(True))]
        for victim in {"one": [ranks[rank]], "every": everyone or ranks, "the": command}[blow.split()[0]]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(victim, BLOWS[blow])
        self.struck.update(ranks)
        self.landed[blow] += 1
        self._until(lambda: not any(map(_is_alive, ranks)))
        self.starts = self._count_starts()
        self.landed["left a checkpoint unfinished"] += moment != "while starting" and self._is_saving()

    def _until(self, holds: Callable[[], bool]) -> None:
        while not holds() and not self.done.wait(_POLL_SECONDS):
            pass

    def _ranks(self) -> list[int]:
        return [
            heartbeat.pid
            for heartbeat in read_heartbeats(self.run / "ranks").values()
            if heartbeat.pid not in self.struck
        ]

    def _is_training(self) -> bool:
        """Until then, the metrics and an unfinished checkpoint are those that the last blow left."""
        return self._count_starts() > self.starts

    def _count_starts(self) -> int:
        return _read(self.run / "events.jsonl").count(b'"event": "start"')

    def _updates(self) -> int:
        return _read(self.run / "metrics.jsonl").count(b"\n")

    def _is_saving(self) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return any(self.run.glob("checkpoints/*/checkpoint.json.partial"))
        return False


def _read(path: Path) -> bytes:
    with contextlib.suppress(FileNotFoundError):
        return path.read_bytes()
    return b""


def _is_alive(pid: int) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    return False


def as_a_process(job: Path, run: Path, saboteur: Saboteur) -> int:
    words = [sys.executable, "-m", "xbackend", "train", str(job), "--platform", "cpu", "--output", str(run)]
    with job.with_name("log").open("a") as log, subprocess.Popen(words, stdout=log, stderr=log) as command:
        saboteur.command = command.pid
        try:
            return command.wait(_RUN_SECONDS)
        finally:
            command.kill()


def trial(folder: Path, layout: str, seed: int, blows: Sequence[tuple[str, str]], launch: Launch) -> Counter[str]:
    """What landed. Raises AssertionError unless the run ends as the unbroken one."""
    job, unbroken, run = write_job(folder, job_for(layout, len(blows))), folder / "unbroken", folder / "run"
    assert launch(job, unbroken, Saboteur(unbroken, "", ())) == 0, "the unbroken run failed"
    saboteur = Saboteur(run, f"{seed} {layout}", blows)
    thread = threading.Thread(target=saboteur.work)
    thread.start()
    try:
        for _ in range(len(blows) + 1):
            # A dead rank is the command's to restart. Only after a blow to the command itself is it started again.
            if (status := launch(job, run, saboteur)) not in (-signal.SIGKILL, STOPPED, 128 + signal.SIGTERM):
                break
    finally:
        saboteur.done.set()
        thread.join()
    assert status == 0, f"it ended with status {status}"
    assert not any(map(_is_alive, saboteur.struck)), "a worker was left behind"
    assert _figures(run) == _figures(unbroken), "the metrics differ"
    assert _final_state(run) == _final_state(unbroken), "the last checkpoints differ"
    return saboteur.landed


def _figures(run: Path) -> list[list[Any]]:
    return [[line.get(key) for key in _EXACT] for line in read_metrics(run)]


def _final_state(run: Path) -> dict[str, Any]:
    """As stock torch reads it."""
    last = max(run.glob("checkpoints/*/checkpoint.json"))
    dcp_to_torch_save(last.parent, whole := run / "whole.pt")
    manifest = json.loads(last.read_bytes())
    counts = {key: manifest[key] for key in ("step", "samples", "optimizer_steps", "loss_scale")}
    return counts | {name: x.flatten().view(torch.uint8).numpy().tobytes() for name, x in torch.load(whole).items()}


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--blows", type=int, default=12, help="for each of the six layouts")
    options = parser.parse_args()
    chance, total = random.Random(options.seed), Counter[str]()
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    for layout in list(LAYOUTS)[: 1 if options.tiny else None]:
        count = 1 if options.tiny else options.blows
        kinds = chance.choices(list(BLOWS), (6, 1, 3, 1, 1), k=count)
        moments = chance.choices(MOMENTS, (2, 3, 1), k=count)
        blows = list(zip(kinds, moments, strict=True))
        with tempfile.TemporaryDirectory() as folder:
            try:
                landed = trial(Path(folder), layout, options.seed, blows, as_a_process)
            except AssertionError as error:
                sys.exit(f"{Path(folder, 'log').read_text()}\n{layout}: {error}")
        print(f"{layout}: bit for bit after {sum(landed[blow] for blow in BLOWS)} blows", flush=True)
        total += landed
    for what, count in total.most_common():
        print(f"{count:4} {what}")


if __name__ == "__main__":
    main()
