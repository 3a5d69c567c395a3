"""`xb check`: every check that `xb train` makes before launch, going on past each failure."""

import contextlib
import math
import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from xbackend.data.media.plan import sample_images
from xbackend.data.media.survey import survey
from xbackend.data.tokens import prepare_tokens
from xbackend.errors import InputError
from xbackend.job.checks import job_warnings, settle_layout
from xbackend.job.components import locate
from xbackend.job.file import JobFile, line_of
from xbackend.job.hub import read_json, stored_weights
from xbackend.job.media_checks import media_problems
from xbackend.job.model import ResolvedModel, resolve_model, resolve_model_offline
from xbackend.job.optimizer import whole_state
from xbackend.launch.plan import try_optimizer
from xbackend.messages import collected_notes
from xbackend.spec.family import Config
from xbackend.spec.media import RANDOM, TRANSFORMER, VAE, MediaRules, MediaSpec
from xbackend.spec.registry import family_spec, load_object

Severity = Literal["error", "warning", "note"]


@dataclass(frozen=True)
class Finding:
    severity: Severity
    #: In the job file.
    line: int | None
    message: str


@dataclass
class Report:
    findings: list[Finding] = field(default_factory=list)
    summary: list[str] = field(default_factory=list)
    buckets: list[dict[str, object]] = field(default_factory=list)
    #: The job file's.
    text: str = ""
    #: Keys whose values are not the file's.
    overridden: Collection[str] = ()

    def add(self, severity: Severity, messages: str) -> None:
        for message in messages.split("\n"):
            stated, key = re.match(r"\S+\.toml:(\d+):", message), re.match(r"[a-z]+\.[a-z_0-9.]*\w", message)
            in_file = line_of(self.text, key[0]) if key and key[0] not in self.overridden else None
            line = int(stated[1]) if stated else in_file
            self.findings.append(Finding(severity, line, message))

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """Its notes and its failure become findings."""
        with collected_notes() as notes:
            try:
                yield
            except InputError as error:
                self.add("error", str(error))
        for text in notes:
            self.add("note", text)

    def count(self, severity: Severity) -> int:
        return sum(finding.severity == severity for finding in self.findings)

    def lines(self) -> list[str]:
        listed = [f"{f.severity}: {f'line {f.line}: ' if f.line else ''}{f.message}" for f in self.findings]
        return [*self.summary, *listed, f"{self.count('error')} error(s), {self.count('warning')} warning(s)"]


def check_job(file: JobFile, report: Report) -> None:
    report.text = file.text
    os.environ.update(file.job.env)  # It may say where the caches are.
    model, job = None, None
    with report.step():
        model = resolve_model(file)
    if model:
        _check_weights(model, report)
        if isinstance(model.family, MediaSpec) and file.job.export and file.job.export.format == "comfyui":
            with report.step():
                model.family.comfyui_name("")
        # Only the libraries know these names, and importing them takes seconds.
        if (model.lora and model.lora.targets) or VAE in file.job.model.config:
            with report.step():
                load_object("xbackend.training.setup:load_family")(model, file.job.train.precision)
    else:
        model = _stand_in(file, report)
    sizes = model.sizes if model else None
    with report.step():
        job = settle_layout(file.job, sizes, warn=False)
    for text in job_warnings(job or file.job, sizes):
        report.add("warning", text)
    if job:
        batch = f"{job.train.micro_batch_size} per micro-batch x {job.micro_batches} micro-batches x dp {job.dp}"
        report.summary.append(
            f"{job.world_size} device(s), {job.parallel.engine}: {batch} = {job.global_batch_size} samples per update"
        )
        if whole_state(job):
            with report.step():
                try_optimizer(None, job)
    with report.step():
        if model and model.sizes.media is None:
            report.summary += prepare_tokens(file, model).describe(file.job)
        elif model and model.sizes.media and not any(media_problems(file.job, sizes)):
            _check_media(file, model.sizes.media, job.global_batch_size if job else None, report)


def _stand_in(file: JobFile, report: Report) -> ResolvedModel | None:
    """The data can be checked without the model's files, against what such a model usually is."""
    with contextlib.suppress(InputError):
        if model := resolve_model_offline(file):
            return model
    with contextlib.suppress(InputError):
        if file.job.model.family and isinstance(spec := family_spec(file.job.model.family), MediaSpec):
            preset = next(iter(spec.presets))
            model = resolve_model_offline(
                replace(file, job=file.job.with_values(model={"source": preset, "components": {}, "init": None}))
            )
            report.add("note", f"checking the rest against the preset {preset}")
            return model
    return None


def _check_weights(model: ResolvedModel, report: Report) -> None:
    """Those that are on this machine. Nothing large is downloaded."""
    spec = model.family
    if not isinstance(spec, MediaSpec):
        with report.step():
            if model.pretrained and model.location and Path(model.location).is_absolute():
                stored_weights(Path(model.location))
        return
    weighted = [*[TRANSFORMER] * model.pretrained, VAE, *spec.text_encoders]
    for name in (*weighted, *(encoder.tokenizer for encoder in spec.text_encoders.values())):
        with report.step():
            if model.components.get(name) != RANDOM:
                path = locate(spec, name, model.components, weights=False)
                if name in weighted and Path(model.components[name]).is_absolute():
                    stored_weights(path)
                if name != TRANSFORMER and name in weighted and (path / "config.json").is_file():
                    _check_kind(spec, name, read_json(path / "config.json"))


def _check_kind(spec: MediaSpec, name: str, config: Config) -> None:
    needed = spec.vae_class if name == VAE else spec.text_encoders[name].stock_class
    kind = str(config.get("model_type") or config.get("_class_name") or needed)
    if not needed.lower().startswith(kind.lower().partition("_")[0]):
        raise InputError(f"model.components.{name} is a {kind}, but {spec.name} needs a {needed}.")


def _check_media(file: JobFile, rules: MediaRules, batch: int | None, report: Report) -> None:
    job, found = file.job, survey(file, rules)
    tokens = job.data.caption_tokens or rules.caption_tokens
    report.summary += found.table(rules, batch, tokens)
    report.summary += [f"For example, {example.clip.file}: {example.caption[:200]!r}" for example in found.train[:1]]
    report.summary.append(f"The cache will take about {math.ceil(found.cache_bytes(rules, job, tokens) / 1e6):,} MB.")
    report.buckets = found.buckets(rules, batch)
    report.findings += [Finding("warning", None, text) for text in (*found.skipped, *found.warnings(job.data))]
    if problem := found.problem(job.data, bool(job.eval.path)):
        report.add("error", problem)
    sample_images(file, rules)
