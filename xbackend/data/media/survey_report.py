"""Describe a survey of a job's images and videos for `xb check` and `xb prepare`: its files, buckets and cache size."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from xbackend.data.media.buckets import Example
from xbackend.data.media.order import compute_epoch_stats
from xbackend.data.media.summary import Survey
from xbackend.job.check_records import BucketRecord, MediaRecord
from xbackend.job.diffusion_tables import LastBatch
from xbackend.job.schema import Job
from xbackend.spec.diffusion import DiffusionRules


def describe_files(survey: Survey) -> list[MediaRecord]:
    """Return how each file is used, as `xb check --json` prints it."""
    entries = [
        *_describe_split(survey.train, use="training"),
        *_describe_split(survey.validation, use="validation"),
        *_describe_split(survey.test, use="test"),
    ]
    for row in survey.skipped_rows:
        entries.append({"file": row.file, "use": "skipped", "reason": row.skip_reason})
    for file, reason in survey.left_out_files.items():
        entries.append({"file": file, "use": "left out", "reason": reason})
    return entries


def describe_buckets(
    survey: Survey, rules: DiffusionRules, batch: int | None, last_batch: LastBatch
) -> list[BucketRecord]:
    """Return each bucket's shape and counts. The counts of updates need `batch`, the global batch size."""
    trained = Counter(example.clip.shape for example in survey.train)
    held_out = Counter(example.clip.shape for example in survey.validation + survey.test)

    buckets = []
    for shape in sorted(trained | held_out):
        record: BucketRecord = {
            "size": shape.size,
            "frames": shape.frames,
            "latent_frames": rules.latent_frames(shape.frames),
            "tokens": rules.tokens(shape),
            "samples": trained[shape],
            "dropped": 0,
            "held_out": held_out[shape],
        }
        if batch:
            record = {**record, **compute_epoch_stats(trained[shape], batch, last_batch)}
        buckets.append(record)
    return buckets


def format_bucket_table(
    survey: Survey, rules: DiffusionRules, *, batch: int | None, caption_tokens: int, last_batch: LastBatch
) -> list[str]:
    """Return the lines of the table of buckets, and of the counts of files below it.

    `batch` is the global batch size. If it is None, the columns about updates are left out.
    """
    lines = _align_columns(describe_buckets(survey, rules, batch, last_batch))

    skipped_count = len(survey.skipped_rows)
    lines.append(
        f"{survey.row_count - skipped_count:,} of {survey.row_count:,} files are used and {skipped_count:,} skipped. "
        f"They give {len(survey.train):,} training sample(s). Captions are cut at {caption_tokens} tokens."
    )
    if survey.left_out_files:
        lines.append(f"{len(survey.left_out_files):,} other file(s) are left out.")
    return lines


def estimate_cache_bytes(survey: Survey, rules: DiffusionRules, job: Job, caption_tokens: int) -> int:
    """Estimate the size of the cached latents and caption embeddings."""
    clips = {}
    first_frames = {}
    captions = set()
    for example in survey.all_examples:
        clips[example.clip.content_key] = example.clip.shape
        captions.add(example.caption)
        if example.conditioning_frame:
            first_frames[example.conditioning_frame.content_key] = example.conditioning_frame.shape

    pixels = 0
    for shape in clips.values():
        pixels += shape.height * shape.width * rules.latent_frames(shape.frames)
    for shape in first_frames.values():
        pixels += shape.height * shape.width * (job.diffusion.image_noise_draws or 1)

    # Each latent is stored as a mean and a standard deviation.
    latent_values = 2 * rules.channels * (pixels // rules.compression**2)
    caption_values = len(captions) * caption_tokens * rules.text_width
    bytes_per_value = 4 if job.train.precision == "fp32" else 2
    return (latent_values + caption_values) * bytes_per_value


def _describe_split(examples: Sequence[Example], use: str) -> Iterator[MediaRecord]:
    """Yield one entry per file in `examples`, with its captions, buckets and sample count. `use` names the split."""
    examples_by_file = defaultdict(list)
    for example in examples:
        examples_by_file[example.clip.file].append(example)

    for file, own_examples in examples_by_file.items():
        captions = dict.fromkeys(example.caption for example in own_examples)
        shapes = dict.fromkeys(str(example.clip.shape) for example in own_examples)
        yield {
            "file": file,
            "use": use,
            "captions": list(captions),
            "buckets": list(shapes),
            "samples": len(own_examples),
        }


def _align_columns(records: Sequence[Mapping[str, object]]) -> list[str]:
    """Return a header and a line for each record, in columns that are aligned to the right."""
    if not records:
        return []

    columns = []
    for key in records[0]:
        cells = [key.replace("_", " ")]
        for record in records:
            value = record[key]
            cells.append(value if isinstance(value, str) else f"{value:,}")

        width = max(map(len, cells))
        columns.append([cell.rjust(width) for cell in cells])
    return ["  ".join(row) for row in zip(*columns, strict=True)]
