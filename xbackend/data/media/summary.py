"""Defines `Survey`, the result of examining a job's files, and formats its tables, warnings and errors."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from xbackend.data.media.buckets import Example, compute_upscale_factor
from xbackend.data.media.order import compute_epoch_stats
from xbackend.data.media.rows import FileMessages, MediaRow
from xbackend.job.check_records import BucketRecord, MediaRecord
from xbackend.job.diffusion_shapes import aspect_distance
from xbackend.job.diffusion_tables import LastBatch, PixelSize
from xbackend.job.schema import Data, Job
from xbackend.spec.diffusion import DiffusionRules

#: A note is printed if fitting a file to its bucket upscales it by more, or keeps a smaller fraction, than this.
_MAX_SILENT_UPSCALE = 2
_MIN_SILENT_FRACTION_KEPT = 2 / 3

_ENLARGED = "{} are enlarged to more than twice their size, to fill their bucket"
_STRETCHED = "{} are stretched by more than half, as no bucket is near their shape"
_CROPPED = "{} lose over a third to the crop, as no bucket is near their shape"


@dataclass(frozen=True)
class Survey:
    """The examples of a job, and the reason for every file that is not used."""

    #: An example with n repeats appears n times in this list.
    train: list[Example]
    validation: list[Example]
    test: list[Example]
    #: How many rows were listed, usable or not.
    row_count: int
    #: Each row that gives no sample, with its `skip_reason` set.
    skipped_rows: Sequence[MediaRow]
    #: The files that were never meant as samples, such as masks, each with the reason.
    left_out_files: Mapping[str, str] = field(default_factory=dict)
    #: The warnings from listing and decoding the files, ready to print.
    file_warnings: Sequence[str] = ()

    @property
    def all_examples(self) -> list[Example]:
        return [*self.train, *self.validation, *self.test]

    @property
    def skip_messages(self) -> list[str]:
        """A message for each row that gives no sample."""
        messages = []
        for row in self.skipped_rows:
            message = f"{row.file} is skipped: {row.skip_reason}"
            if row.location:
                message = f"{row.location}: {message}"
            messages.append(message)
        return messages

    def describe_files(self) -> list[MediaRecord]:
        """Return how each file is used, as `xb check --json` prints it."""
        entries = [
            *_describe_split(self.train, use="training"),
            *_describe_split(self.validation, use="validation"),
            *_describe_split(self.test, use="test"),
        ]
        for row in self.skipped_rows:
            entries.append({"file": row.file, "use": "skipped", "reason": row.skip_reason})
        for file, reason in self.left_out_files.items():
            entries.append({"file": file, "use": "left out", "reason": reason})
        return entries

    def list_warnings(self, data: Data) -> Iterator[str]:
        """Yield the warnings about the files that are used."""
        yield from self.file_warnings

        trained_digests = {example.clip.probe.digest for example in self.train}
        leaked = {example.clip.file for example in self.validation if example.clip.probe.digest in trained_digests}
        if leaked:
            yield f"{len(leaked)} file(s) of eval.path, such as {min(leaked)}, are trained on too"

        uneven = {example.clip.file for example in self.train if example.clip.probe.has_variable_rate}
        if uneven and data.fps == "source":
            yield (
                f"{len(uneven)} video(s), such as {min(uneven)}, have a variable frame rate. Their stored frames are "
                "used unchanged: leave data.fps out to space them evenly"
            )

    def find_problem(self, job: Job, rules: DiffusionRules) -> str | None:
        """Return why `job` cannot train on these files, or None if it can."""
        if not self.train:
            return f"data.path gives no sample: none of its {self.row_count} images and videos can be used."
        if len(self.skipped_rows) > job.data.max_skipped * self.row_count:
            return (
                f"{len(self.skipped_rows)} of {self.row_count} files cannot be used, which is more than "
                f"data.max_skipped = {job.data.max_skipped:g} allows. Fix or remove them, or raise the limit."
            )

        if job.eval.path and not self.validation:
            return "eval.path gives no sample."
        held_out_shares = job.data.split[1:]
        for share, examples in zip(held_out_shares, (self.validation, self.test), strict=False):
            if share and not examples:
                return "data.path has too few files to hold some out. Change data.split."

        file_by_shape = {example.clip.shape: example.clip.file for example in self.all_examples}
        smallest = min(file_by_shape, key=rules.tokens)
        if rules.tokens(smallest) < job.parallel.cp:
            return (
                f"parallel.cp = {job.parallel.cp} is more than the {rules.tokens(smallest)} token(s) of "
                f"{file_by_shape[smallest]}. Remove files this small, or set data.sizes."
            )
        return None

    def list_resize_notes(self, data: Data) -> list[str]:
        """Return notes on the training files that are far from the size or the aspect of their buckets."""
        aspect_message = _STRETCHED if data.fit == "stretch" else _CROPPED

        notes = FileMessages()
        for example in self.train:
            clip = example.clip
            size = PixelSize(clip.shape.width, clip.shape.height)
            if compute_upscale_factor(size, clip.probe) > _MAX_SILENT_UPSCALE:
                notes.add(_ENLARGED, clip.file)

            # The distance is the logarithm of the ratio between the two aspects.
            distance = aspect_distance(size, (clip.probe.width, clip.probe.height))
            if math.exp(-distance) < _MIN_SILENT_FRACTION_KEPT:
                notes.add(aspect_message, clip.file)
        return notes.format_lines()

    def describe_buckets(self, rules: DiffusionRules, batch: int | None, last_batch: LastBatch) -> list[BucketRecord]:
        """Return each bucket's shape and counts. The counts of updates are included only if `batch` is known."""
        trained = Counter(example.clip.shape for example in self.train)
        held_out = Counter(example.clip.shape for example in self.validation + self.test)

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

    def estimate_cache_bytes(self, rules: DiffusionRules, job: Job, caption_tokens: int) -> int:
        """Estimate the size of the cached latents and caption embeddings."""
        clips = {}
        first_frames = {}
        captions = set()
        for example in self.all_examples:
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

    def format_table(
        self, rules: DiffusionRules, batch: int | None, caption_tokens: int, last_batch: LastBatch
    ) -> list[str]:
        """Return the lines of the table of buckets, and of the counts of files below it."""
        lines = _align_columns(self.describe_buckets(rules, batch, last_batch))

        skipped_count = len(self.skipped_rows)
        lines.append(
            f"{self.row_count - skipped_count:,} of {self.row_count:,} files are used and {skipped_count:,} skipped. "
            f"They give {len(self.train):,} training sample(s). Captions are cut at {caption_tokens} tokens."
        )
        if self.left_out_files:
            lines.append(f"{len(self.left_out_files):,} other file(s) are left out.")
        return lines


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
