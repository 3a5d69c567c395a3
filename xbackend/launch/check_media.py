"""What `xb check` says of a job's images and videos."""

import math

from xbackend.data.cache import cache_folder, name_of
from xbackend.data.media.caption_lengths import cut_captions, main_encoder
from xbackend.data.media.order import never_drawn
from xbackend.data.media.plan import sample_images
from xbackend.data.media.rows import Tally
from xbackend.data.media.sheet import MOST_SAMPLES, chosen, write_sheet
from xbackend.data.media.survey import Survey, survey
from xbackend.errors import InputError
from xbackend.job.diffusion_shapes import encoder_tokens
from xbackend.job.file import JobFile
from xbackend.job.findings import Finding
from xbackend.job.model import ResolvedModel
from xbackend.job.review import CheckReport
from xbackend.spec.diffusion import DiffusionRules


def check_media(
    file: JobFile, model: ResolvedModel, rules: DiffusionRules, batch: int | None, report: CheckReport
) -> None:
    job, found = file.job, survey(file, rules)
    tokens = job.data.caption_tokens or rules.caption_tokens
    report.summary += found.table(rules, batch, tokens, job.data.last_batch)
    report.summary += [f"For example, {example.clip.file}: {example.caption[:200]!r}" for example in found.train[:1]]
    report.summary.append(f"The cache will take about {math.ceil(found.cache_bytes(rules, job, tokens) / 1e6):,} MB.")
    report.buckets = found.buckets(rules, batch, job.data.last_batch)
    report.media = found.inventory()
    report.findings += [Finding("warning", text) for text in (*found.skipped, *found.warnings(job.data))]
    if problem := found.problem(job, rules):
        report.add("error", problem)
    lost = never_drawn(found.train, batch or 1, job.data.last_batch)
    if lost:
        message, is_most = lost
        report.add("error" if is_most else "warning", message)
    _count_cut_captions(found, model, encoder_tokens(job.data, main_encoder(model), tokens), report)
    sample_images(file, rules)
    if report.show and found.train:
        _show(file, found, report)


def _count_cut_captions(found: Survey, model: ResolvedModel, tokens: int, report: CheckReport) -> None:
    examples = [*found.train, *found.validation, *found.test]
    try:
        cut = cut_captions({example.caption for example in examples}, model, tokens)
    except InputError as error:
        report.add("note", f"the captions that are cut at {tokens} tokens cannot be counted: {error}")
        return
    tally = Tally()
    for example in examples:
        if example.caption in cut:
            tally.add(f"{{}} have a caption that is cut at {tokens} tokens", example.clip.file)
    report.findings += [Finding("warning", line) for line in tally.lines()]


def _show(file: JobFile, found: Survey, report: CheckReport) -> None:
    if report.show > MOST_SAMPLES:
        report.add("note", f"a contact sheet holds at most {MOST_SAMPLES} samples")
    examples = chosen(found.train, min(report.show, MOST_SAMPLES))
    # In the cache, where no later listing takes it for a sample.
    name = name_of([(example.clip.content, example.caption) for example in examples])
    path = cache_folder(file) / "media" / "sheets" / f"{name}.png"
    write_sheet(path, examples)
    for number, example in enumerate(examples, 1):
        report.summary.append(f"{number}. {example.clip.file} at {example.clip.shape}: {example.caption!r}")
    report.add("note", f"the contact sheet of {len(examples)} sample(s) is {path}")
