"""What `xb check` says of a job's images and videos."""

import math

from xbackend.data.cache import cache_folder, cache_key
from xbackend.data.media.caption_lengths import find_truncated_captions, main_encoder
from xbackend.data.media.order import find_dropped_buckets
from xbackend.data.media.plan import sample_images
from xbackend.data.media.rows import Tally
from xbackend.data.media.sheet import MOST_SAMPLES, choose_examples, write_sheet
from xbackend.data.media.summary import Survey
from xbackend.data.media.survey import survey
from xbackend.errors import InputError
from xbackend.job.diffusion_shapes import encoder_tokens
from xbackend.job.file import JobFile
from xbackend.job.findings import Finding
from xbackend.job.model import ResolvedModel
from xbackend.job.review import CheckReport

from .spec import rules_of

_EXAMPLE_CAPTION_CHARACTERS = 200


def check_media(file: JobFile, model: ResolvedModel, global_batch_size: int | None, report: CheckReport) -> None:
    """Probe every file, and report the buckets, the files that are skipped, and the captions that are cut."""
    job = file.job
    rules = rules_of(model.sizes)
    caption_tokens = job.data.caption_tokens or rules.caption_tokens
    found = survey(file, rules)

    report.summary += found.table(rules, global_batch_size, caption_tokens, job.data.last_batch)
    if found.train:
        example = found.train[0]
        report.summary.append(f"For example, {example.clip.file}: {example.caption[:_EXAMPLE_CAPTION_CHARACTERS]!r}")
    cache_megabytes = math.ceil(found.cache_bytes(rules, job, caption_tokens) / 1e6)
    report.summary.append(f"The cache will take about {cache_megabytes:,} MB.")
    report.buckets = found.buckets(rules, global_batch_size, job.data.last_batch)
    report.media = found.inventory()

    for text in (*found.skipped, *found.warnings(job.data)):
        report.findings.append(Finding("warning", text))
    problem = found.problem(job, rules)
    if problem:
        report.add("error", problem)

    undrawn = find_dropped_buckets(found.train, global_batch_size or 1, job.data.last_batch)
    if undrawn:
        message, is_most = undrawn
        report.add("error" if is_most else "warning", message)

    _report_cut_captions(found, model, encoder_tokens(job.data, main_encoder(model), caption_tokens), report)
    # This raises InputError if a first frame for `sample.prompts` cannot be read.
    sample_images(file, rules)
    if report.show and found.train:
        _write_contact_sheet(file, found, report)


def _report_cut_captions(found: Survey, model: ResolvedModel, tokens: int, report: CheckReport) -> None:
    """Warn of the captions that are longer than the main text encoder's `tokens`."""
    examples = [*found.train, *found.validation, *found.test]
    try:
        cut = find_truncated_captions({example.caption for example in examples}, model, tokens)
    except InputError as error:
        report.add("note", f"the captions that are cut at {tokens} tokens cannot be counted: {error}")
        return

    tally = Tally()
    for example in examples:
        if example.caption in cut:
            tally.add(f"{{}} have a caption that is cut at {tokens} tokens", example.clip.file)
    for line in tally.lines():
        report.findings.append(Finding("warning", line))


def _write_contact_sheet(file: JobFile, found: Survey, report: CheckReport) -> None:
    """Write one picture that shows `report.show` samples as they are cropped, and list their captions."""
    if report.show > MOST_SAMPLES:
        report.add("note", f"a contact sheet holds at most {MOST_SAMPLES} samples")
    examples = choose_examples(found.train, min(report.show, MOST_SAMPLES))

    # The sheet goes into the cache, where no later listing takes it for a sample.
    name = cache_key([(example.clip.content, example.caption) for example in examples])
    path = cache_folder(file) / "media" / "sheets" / f"{name}.png"
    write_sheet(path, examples)

    for number, example in enumerate(examples, 1):
        report.summary.append(f"{number}. {example.clip.file} at {example.clip.shape}: {example.caption!r}")
    report.add("note", f"the contact sheet of {len(examples)} sample(s) is {path}")
