"""What a job's files will become: its examples, and every file that gives none. It needs no weights."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from xbackend.data import builtin
from xbackend.data.cache import cache_folder, name_of
from xbackend.data.media.buckets import Buckets, Example, Unusable
from xbackend.data.media.generated import write_generated
from xbackend.data.media.index import probe_files
from xbackend.data.media.listing import Lister, Row
from xbackend.data.samples import split_range
from xbackend.errors import InputError
from xbackend.job.file import JobFile
from xbackend.job.schema import Data, Job
from xbackend.spec.media import MediaRules


@dataclass(frozen=True)
class Survey:
    #: With its repeats.
    train: list[Example]
    validation: list[Example]
    test: list[Example]
    files: int
    #: Each file that is left out, with the reason.
    skipped: list[str]

    def warnings(self, data: Data) -> Iterator[str]:
        trained = {example.clip.probe.digest for example in self.train}
        if seen := {example.clip.file for example in self.validation if example.clip.probe.digest in trained}:
            yield f"{len(seen)} file(s) of eval.path, such as {min(seen)}, are trained on too"
        uneven = {example.clip.file for example in self.train if example.clip.probe.has_variable_rate}
        if uneven and data.fps == "source":
            yield (
                f"{len(uneven)} video(s), such as {min(uneven)}, have a variable frame rate. Their frames are taken "
                "as they come: leave data.fps out to space them evenly"
            )

    def problem(self, data: Data, has_eval_path: bool) -> str | None:
        if not self.train:
            return f"data.path gives no sample: none of its {self.files} images and videos can be used."
        if len(self.skipped) > data.max_skipped * self.files:
            return (
                f"{len(self.skipped)} of {self.files} files cannot be used, which is more than data.max_skipped = "
                f"{data.max_skipped:g} allows. Mend or remove them, or raise it."
            )
        if has_eval_path and not self.validation:
            return "eval.path gives no sample."
        if any(share and not part for share, part in zip(data.split[1:], (self.validation, self.test), strict=False)):
            return "data.path has too few files to hold some out. Change data.split."
        return None

    def buckets(self, rules: MediaRules, batch: int | None) -> list[dict[str, object]]:
        train, held_out = (Counter(e.clip.shape for e in part) for part in (self.train, self.validation + self.test))
        return [
            {"size": shape.size, "frames": shape.frames, "latent_frames": rules.latent_frames(shape.frames)}
            | {"tokens": rules.tokens(shape), "samples": train[shape], "dropped": 0, "held_out": held_out[shape]}
            | ({"updates": -(-train[shape] // batch), "repeated": -train[shape] % batch} if batch else {})
            for shape in sorted(train | held_out)
        ]

    def cache_bytes(self, rules: MediaRules, job: Job, caption_tokens: int) -> int:
        """An estimate."""
        examples = [*self.train, *self.validation, *self.test]
        frames = {e.clip.content: (e.clip.shape, rules.latent_frames(e.clip.shape.frames)) for e in examples}
        frames |= {
            ("image", *e.image.content): (e.image.shape, job.diffusion.image_noise_draws or 1)
            for e in examples
            if e.image
        }
        latents = sum(shape.height * shape.width * count for shape, count in frames.values()) // rules.compression**2
        text = len({example.caption for example in examples}) * caption_tokens * rules.text_width
        return (2 * rules.channels * latents + text) * (4 if job.train.precision == "fp32" else 2)

    def table(self, rules: MediaRules, batch: int | None, caption_tokens: int) -> list[str]:
        buckets = self.buckets(rules, batch)
        rows = [[key.replace("_", " ") for key in bucket] for bucket in buckets[:1]]
        rows += [[v if isinstance(v, str) else f"{v:,}" for v in bucket.values()] for bucket in buckets]
        widths = [max(map(len, column)) for column in zip(*rows, strict=False)]
        lines = ["  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=False)) for row in rows]
        return [
            *lines,
            f"{self.files - len(self.skipped):,} of {self.files:,} files are used and {len(self.skipped):,} skipped. "
            f"They give {len(self.train):,} training sample(s). Captions are cut at "
            f"{caption_tokens} tokens.",
        ]


def survey(file: JobFile, rules: MediaRules) -> Survey:
    job, cache = file.job, cache_folder(file)
    ours = {cache.resolve(), file.path(file.output).resolve()}
    data, lister = job.data, Lister(job.data, ours, file.path(job.data.folder) if job.data.folder else None)
    if data.path is None:
        raise InputError("the job has no data. Set data.path to a folder, a CSV or JSON Lines manifest, or a list.")
    if len(data.path) > 1 and (data.captions or data.images):
        raise InputError("data.captions and data.images go with one list of files, but data.path has several.")

    def rows(key: str, path: str, *beside: str | None) -> list[Row]:
        if path == builtin.REHEARSAL:
            return lister.rows(key, write_generated(cache, rules.frame_step is not None))
        return lister.rows(key, file.path(path), *(file.path(other) if other else None for other in beside))

    listed = [
        (rows("data.path", entry.path, data.captions, data.images), entry.repeats or data.repeats)
        for entry in data.path
    ]
    held_out = rows("eval.path", job.eval.path, job.eval.captions) if job.eval.path else []
    every_row = [*(row for part, _ in listed for row in part), *held_out]
    names = [name for row in every_row for name in (row.file, row.image if rules.needs_image else None) if name]
    memory = _probes_file(cache, [file.path(entry.path) for entry in data.path])
    probes = probe_files(dict.fromkeys(names), memory, job.prepare.file_timeout_seconds)
    buckets, skipped = Buckets(data, rules), []

    def examples(part: Sequence[Row]) -> Iterator[Example]:
        for row in part:
            try:
                yield from buckets.examples(row, probes)
            except Unusable as error:
                skipped.append(f"{f'{row.place}: ' if row.place else ''}{row.file} is skipped: {error}")

    usable = [(example, repeats) for part, repeats in listed for example in examples(part)]
    # Files are held out whole and by their content, so that neither a copy nor another clip of one is trained on.
    digests = sorted({example.clip.probe.digest for example, _ in usable})
    part_of = {digests[i]: part for part, own in enumerate(split_range(len(digests), data.split)) for i in own}
    parts: list[list[Example]] = [[], list(examples(held_out)), []]
    for example, repeats in usable:
        part = part_of[example.clip.probe.digest]
        parts[part] += [example] * (1 if part else repeats)
    return Survey(parts[0], parts[1], parts[2], len(every_row), skipped)


def _probes_file(cache: Path, sources: list[Path]) -> Path:
    return cache / "media" / "probes" / f"{name_of(*map(str, sources))}.jsonl"
