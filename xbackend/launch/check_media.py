"""What `xb check` says of a job's images and videos."""

import math

from xbackend.data.cache import cache_folder, name_of
from xbackend.data.media.plan import sample_images
from xbackend.data.media.sheet import MOST_SAMPLES, chosen, write_sheet
from xbackend.data.media.survey import Survey, survey
from xbackend.findings import Finding
from xbackend.job.file import JobFile
from xbackend.job.review import Report
from xbackend.spec.media import MediaRules


def check_media(file: JobFile, rules: MediaRules, batch: int | None, report: Report) -> None:
    job, found = file.job, survey(file, rules)
    tokens = job.data.caption_tokens or rules.caption_tokens
    report.summary += found.table(rules, batch, tokens)
    report.summary += [f"For example, {example.clip.file}: {example.caption[:200]!r}" for example in found.train[:1]]
    report.summary.append(f"The cache will take about {math.ceil(found.cache_bytes(rules, job, tokens) / 1e6):,} MB.")
    report.buckets = found.buckets(rules, batch)
    report.findings += [Finding("warning", text) for text in (*found.skipped, *found.warnings(job.data))]
    if problem := found.problem(job, rules):
        report.add("error", problem)
    sample_images(file, rules)
    if report.show and found.train:
        _show(file, found, report)


def _show(file: JobFile, found: Survey, report: Report) -> None:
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
