"""What `xb check` says of a job's images and videos."""

import math

from xbackend.data.media.plan import sample_images
from xbackend.data.media.survey import survey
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
    if problem := found.problem(job.data, bool(job.eval.path)):
        report.add("error", problem)
    sample_images(file, rules)
