"""Defines `Survey`, the result of examining a job's files, and finds the problems in it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from xbackend.data.media.buckets import Example, compute_upscale_factor
from xbackend.data.media.rows import FileMessages, MediaRow
from xbackend.job.diffusion_shapes import aspect_distance
from xbackend.job.diffusion_tables import PixelSize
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
