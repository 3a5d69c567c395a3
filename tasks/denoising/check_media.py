"""Adds a diffusion job's images and videos to the report of `xb check`, as summary lines and findings."""

import math

from xbackend.data.cache import cache_folder, cache_key
from xbackend.data.media.caption_lengths import find_main_encoder, find_truncated_captions
from xbackend.data.media.order import find_dropped_buckets
from xbackend.data.media.plan import load_sample_images
from xbackend.data.media.rows import FileMessages
from xbackend.data.media.sheet import MAX_SHEET_SAMPLES, choose_examples, write_sheet
from xbackend.data.media.summary import Survey
from xbackend.data.media.survey import survey
from xbackend.data.media.survey_report import (
    describe_buckets,
    describe_files,
    estimate_cache_bytes,
    format_bucket_table,
)
from xbackend.errors import InputError
from xbackend.job.diffusion_shapes import encoder_tokens
from xbackend.job.file import JobFile
from xbackend.job.findings import Finding
from xbackend.job.model import ResolvedModel
from xbackend.job.review import CheckReport
from xbackend.job.schema import Job
from xbackend.spec.diffusion import DiffusionRules

from .spec import get_diffusion_rules

_EXAMPLE_CAPTION_CHARACTERS = 200


def check_media(file: JobFile, model: ResolvedModel, global_batch_size: int | None, report: CheckReport) -> None:
    """Decode every file, and add the buckets, the skipped files and the truncated captions to `report`.

    `global_batch_size` is None if it is not known yet, and the figures about updates are then omitted. If
    `report.samples_to_show` asks for samples, a contact sheet is also written to the cache.
    """
    job = file.job
    rules = get_diffusion_rules(model.sizes)
    caption_tokens = job.data.caption_tokens or rules.caption_tokens
    surveyed = survey(file, rules)

    report.summary += format_bucket_table(
        surveyed, rules, batch=global_batch_size, caption_tokens=caption_tokens, last_batch=job.data.last_batch
    )
    if surveyed.train:
        example = surveyed.train[0]
        report.summary.append(f"For example, {example.clip.file}: {example.caption[:_EXAMPLE_CAPTION_CHARACTERS]!r}")
    cache_megabytes = math.ceil(estimate_cache_bytes(surveyed, rules, job, caption_tokens) / 1e6)
    report.summary.append(f"The cache will take about {cache_megabytes:,} MB.")
    report.buckets = describe_buckets(surveyed, rules, global_batch_size, job.data.last_batch)
    report.media = describe_files(surveyed)

    _report_file_problems(surveyed, job, rules, report)
    dropped = find_dropped_buckets(surveyed.train, global_batch_size or 1, job.data.last_batch)
    if dropped:
        report.add("error" if dropped.is_majority else "warning", dropped.message)

    max_tokens = encoder_tokens(job.data, find_main_encoder(model), caption_tokens)
    _report_truncated_captions(surveyed, model, max_tokens, report)

    # This raises InputError if a conditioning image for `sample.prompts` cannot be read.
    load_sample_images(file, rules)
    if report.samples_to_show and surveyed.train:
        _write_contact_sheet(file, surveyed, report)


def _report_file_problems(surveyed: Survey, job: Job, rules: DiffusionRules, report: CheckReport) -> None:
    """Add a warning for each skipped or suspicious file, and an error if the job cannot train on the rest."""
    for text in (*surveyed.skip_messages, *surveyed.list_warnings(job.data)):
        report.findings.append(Finding("warning", text))

    problem = surveyed.find_problem(job, rules)
    if problem:
        report.add("error", problem)


def _report_truncated_captions(surveyed: Survey, model: ResolvedModel, tokens: int, report: CheckReport) -> None:
    """Warn about the captions that are longer than the main text encoder's `tokens`."""
    examples = surveyed.all_examples
    try:
        truncated = find_truncated_captions({example.caption for example in examples}, model, tokens)
    except InputError as error:
        report.add("note", f"the captions that are cut at {tokens} tokens cannot be counted: {error}")
        return

    warnings = FileMessages()
    for example in examples:
        if example.caption in truncated:
            warnings.add(f"{{}} have a caption that is cut at {tokens} tokens", example.clip.file)
    for line in warnings.format_lines():
        report.findings.append(Finding("warning", line))


def _write_contact_sheet(file: JobFile, surveyed: Survey, report: CheckReport) -> None:
    """Write one picture that shows `report.samples_to_show` samples as they are cropped, and list their captions."""
    if report.samples_to_show > MAX_SHEET_SAMPLES:
        report.add("note", f"a contact sheet holds at most {MAX_SHEET_SAMPLES} samples")
    examples = choose_examples(surveyed.train, min(report.samples_to_show, MAX_SHEET_SAMPLES))

    # The sheet goes into the cache, so that a later run does not list it as training data.
    name = cache_key([(example.clip.content_key, example.caption) for example in examples])
    path = cache_folder(file) / "media" / "sheets" / f"{name}.png"
    write_sheet(path, examples)

    for number, example in enumerate(examples, 1):
        report.summary.append(f"{number}. {example.clip.file} at {example.clip.shape}: {example.caption!r}")
    report.add("note", f"the contact sheet of {len(examples)} sample(s) is {path}")
