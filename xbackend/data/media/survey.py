"""What a job's files will become: its examples, and every file that gives none. It needs no weights."""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from xbackend.data import builtin
from xbackend.data.cache import cache_folder, name_of
from xbackend.data.media.buckets import Buckets, Example, Unusable, enlargement
from xbackend.data.media.caption_encoding import looks_garbled
from xbackend.data.media.decode import Probe
from xbackend.data.media.generated import write_generated
from xbackend.data.media.index import probe_files
from xbackend.data.media.listing import Lister
from xbackend.data.media.namesakes import Namesakes
from xbackend.data.media.order import bucket_figures
from xbackend.data.media.overlap import find_copies, find_look_alikes
from xbackend.data.media.parts import cropped, located
from xbackend.data.media.rows import Row, Tally
from xbackend.data.samples import split_range
from xbackend.errors import InputError
from xbackend.job.diffusion_shapes import aspect_distance, frame_choices, frame_rate
from xbackend.job.diffusion_tables import LastBatch
from xbackend.job.file import JobFile
from xbackend.job.schema import Data, Job
from xbackend.messages import note
from xbackend.spec.diffusion import DiffusionRules

#: From here on, the user is told what fitting a file to its bucket does to it.
_GROSS_ENLARGEMENT = 2
_LEAST_SHARE_KEPT = 2 / 3
_COPIES_OF_HELD_OUT = "{} are trained on, but have a copy among the held-out files. Remove one of the two"
_LOOK_ALIKES = "{} are held out, but look like a file that is trained on. Remove one of the two if it is a copy"
_GARBLED = '{} have a caption that looks garbled. If the captions are not in UTF-8, set data.encoding, such as "gbk"'


@dataclass(frozen=True)
class Survey:
    #: With its repeats.
    train: list[Example]
    validation: list[Example]
    test: list[Example]
    files: int
    #: Each row that gives no sample, with the reason as its problem.
    skipped_rows: Sequence[Row]
    #: The other files, which are not meant as samples, each with the reason.
    left_out_files: Mapping[str, str] = field(default_factory=dict)
    #: What else the user should know of the files.
    doubts: Sequence[str] = ()

    @property
    def skipped(self) -> list[str]:
        lines = []
        for row in self.skipped_rows:
            place = f"{row.place}: " if row.place else ""
            lines.append(f"{place}{row.file} is skipped: {row.problem}")
        return lines

    @property
    def left_out(self) -> int:
        return len(self.left_out_files)

    def inventory(self) -> list[dict[str, object]]:
        """What becomes of every file."""
        entries: list[dict[str, object]] = []
        for use, part in (("training", self.train), ("validation", self.validation), ("test", self.test)):
            by_file = defaultdict(list)
            for example in part:
                by_file[example.clip.file].append(example)
            for file, examples in by_file.items():
                captions = list(dict.fromkeys(example.caption for example in examples))
                buckets = list(dict.fromkeys(str(example.clip.shape) for example in examples))
                own = {"captions": captions, "buckets": buckets, "samples": len(examples)}
                entries.append({"file": file, "use": use, **own})
        entries += [{"file": row.file, "use": "skipped", "reason": row.problem} for row in self.skipped_rows]
        entries += [{"file": file, "use": "left out", "reason": why} for file, why in self.left_out_files.items()]
        return entries

    def warnings(self, data: Data) -> Iterator[str]:
        yield from self.doubts
        trained = {example.clip.probe.digest for example in self.train}
        if seen := {example.clip.file for example in self.validation if example.clip.probe.digest in trained}:
            yield f"{len(seen)} file(s) of eval.path, such as {min(seen)}, are trained on too"
        uneven = {example.clip.file for example in self.train if example.clip.probe.has_variable_rate}
        if uneven and data.fps == "source":
            yield (
                f"{len(uneven)} video(s), such as {min(uneven)}, have a variable frame rate. Their frames are taken "
                "as they come: leave data.fps out to space them evenly"
            )

    def problem(self, job: Job, rules: DiffusionRules) -> str | None:
        data = job.data
        if not self.train:
            return f"data.path gives no sample: none of its {self.files} images and videos can be used."
        if len(self.skipped_rows) > data.max_skipped * self.files:
            return (
                f"{len(self.skipped_rows)} of {self.files} files cannot be used, which is more than data.max_skipped = "
                f"{data.max_skipped:g} allows. Mend or remove them, or raise it."
            )
        if job.eval.path and not self.validation:
            return "eval.path gives no sample."
        if any(share and not part for share, part in zip(data.split[1:], (self.validation, self.test), strict=False)):
            return "data.path has too few files to hold some out. Change data.split."
        clips = {example.clip.shape: example.clip for example in (*self.train, *self.validation, *self.test)}
        smallest = min(clips, key=rules.tokens)
        if rules.tokens(smallest) < job.parallel.cp:
            return (
                f"parallel.cp = {job.parallel.cp} is more than the {rules.tokens(smallest)} token(s) of "
                f"{clips[smallest].file}. Remove so small a file, or set data.sizes."
            )
        return None

    def misfits(self, data: Data) -> list[str]:
        """What the buckets do to files that are far from their shape."""
        tally = Tally()
        change = "are stretched by more than half" if data.fit == "stretch" else "lose over a third to the crop"
        for clip in (example.clip for example in self.train):
            size = (clip.shape.width, clip.shape.height)
            if enlargement(size, clip.probe) > _GROSS_ENLARGEMENT:
                tally.add("{} are enlarged to more than twice their size, to fill their bucket", clip.file)
            if math.exp(-aspect_distance(size, (clip.probe.width, clip.probe.height))) < _LEAST_SHARE_KEPT:
                tally.add(f"{{}} {change}, as no bucket is near their shape", clip.file)
        return tally.lines()

    def buckets(self, rules: DiffusionRules, batch: int | None, last_batch: LastBatch) -> list[dict[str, object]]:
        train, held_out = (Counter(e.clip.shape for e in part) for part in (self.train, self.validation + self.test))
        return [
            {"size": shape.size, "frames": shape.frames, "latent_frames": rules.latent_frames(shape.frames)}
            | {"tokens": rules.tokens(shape), "samples": train[shape], "dropped": 0, "held_out": held_out[shape]}
            | (bucket_figures(train[shape], batch, last_batch) if batch else {})
            for shape in sorted(train | held_out)
        ]

    def cache_bytes(self, rules: DiffusionRules, job: Job, caption_tokens: int) -> int:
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

    def table(self, rules: DiffusionRules, batch: int | None, caption_tokens: int, last_batch: LastBatch) -> list[str]:
        buckets = self.buckets(rules, batch, last_batch)
        rows = [[key.replace("_", " ") for key in bucket] for bucket in buckets[:1]]
        rows += [[v if isinstance(v, str) else f"{v:,}" for v in bucket.values()] for bucket in buckets]
        widths = [max(map(len, column)) for column in zip(*rows, strict=False)]
        lines = ["  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=False)) for row in rows]
        skipped = len(self.skipped_rows)
        others = [f"{self.left_out:,} other file(s) are left out."] if self.left_out else []
        return [
            *lines,
            f"{self.files - skipped:,} of {self.files:,} files are used and {skipped:,} skipped. "
            f"They give {len(self.train):,} training sample(s). Captions are cut at "
            f"{caption_tokens} tokens.",
            *others,
        ]


def survey(file: JobFile, rules: DiffusionRules) -> Survey:
    job, cache = file.job, cache_folder(file)
    ours = {cache.resolve(), file.path(file.output).resolve()}
    data, lister = job.data, Lister(job.data, ours, file.path(job.data.folder) if job.data.folder else None)
    if data.path is None:
        raise InputError("the job has no data. Set data.path to a folder, a CSV or JSON Lines manifest, or a list.")
    if len(data.path) > 1 and (data.captions or data.images):
        raise InputError("data.captions and data.images go with one list of files, but data.path has several.")

    def rows(key: str, path: str, *beside: str | None, has_repeats: bool = False) -> list[Row]:
        if path == builtin.REHEARSAL:
            return Lister(Data(), ours).rows(key, write_generated(cache, rules.frame_step is not None))
        lists = (file.path(other) if other else None for other in beside)
        return lister.rows(key, file.path(path), *lists, has_repeats=has_repeats)

    listed = [
        replace(row, repeats=row.repeats * (entry.repeats or data.repeats))
        for entry in data.path
        for row in rows("data.path", entry.path, data.captions, data.images, has_repeats=bool(entry.repeats))
    ]
    held_out = rows("eval.path", job.eval.path, job.eval.captions) if job.eval.path else []
    readable = [row for row in (*listed, *held_out) if not row.problem]
    names = [name for row in readable for name in (row.file, row.image if rules.needs_image else None) if name]
    accounted_for = {*names, *(row.file for row in (*listed, *held_out)), *lister.texts_read}
    accounted_for |= lister.split_lists_read
    lister.doubts.forget(lister.texts_read)
    lister.left_out.forget(accounted_for | set(map(os.path.normpath, accounted_for)))
    memory = _probes_file(cache, [file.path(entry.path) for entry in data.path])
    probes = probe_files(dict.fromkeys(names), memory, job.prepare.file_timeout_seconds)
    if data.file_rules > 1:
        probes = {name: Probe(found.flaw) if found.flaw else found for name, found in probes.items()}
        namesakes = Namesakes(probes, lister.left_out, lister.doubts, takes_images=1 in frame_choices(data, rules))
        is_resampled = frame_rate(data, rules) is not None

        def settled(part: list[Row]) -> list[Row]:
            kept = namesakes.sorted_out(part)
            return [row if row.problem else located(row, probes[row.file], is_resampled=is_resampled) for row in kept]

        held_out = settled(held_out)
        listed = _without(settled(listed), held_out, probes)
    for line in lister.left_out.lines():
        note(line)
    every_row = [*listed, *held_out]
    buckets, skipped = Buckets(data, rules), []

    def examples(part: Sequence[Row]) -> Iterator[tuple[Example, int]]:
        for row in part:
            try:
                yield from ((example, row.repeats) for example in buckets.examples(row, _probes_of(row, probes)))
            except Unusable as error:
                skipped.append(replace(row, problem=str(error)))

    for row in every_row:
        if not job.states("data.encoding") and any(map(looks_garbled, row.captions)):
            lister.doubts.add(_GARBLED, row.file)
    for name, probe in probes.items():
        if probe.doubt:
            lister.doubts.add(f"{{}} {probe.doubt}", name)
    usable = list(examples(listed))
    # Files are held out whole and by their content, so that neither a copy nor another clip of one is trained on.
    digests = sorted({probes[example.clip.file].digest for example, _ in usable})
    part_of = {digests[i]: part for part, own in enumerate(split_range(len(digests), data.split)) for i in own}
    parts: list[list[Example]] = [[], [example for example, _ in examples(held_out)], []]
    for example, repeats in usable:
        part = part_of[probes[example.clip.file].digest]
        parts[part] += [example] * (1 if part else repeats)
    trained = {example.clip.file: example.clip.probe for example in parts[0]}
    evaluated = {example.clip.file: example.clip.probe for example in (*parts[1], *parts[2])}
    for name in find_copies(trained, lister.held_out_files):
        lister.doubts.add(_COPIES_OF_HELD_OUT, name)
    for name in find_look_alikes(trained.values(), evaluated):
        lister.doubts.add(_LOOK_ALIKES, name)
    found = Survey(
        train=parts[0],
        validation=parts[1],
        test=parts[2],
        files=len(every_row),
        skipped_rows=skipped,
        left_out_files=lister.left_out.reasons(),
        doubts=lister.doubts.lines(),
    )
    for line in found.misfits(data):
        note(line)
    return found


def _probes_of(row: Row, probes: Mapping[str, Probe]) -> Mapping[str, Probe]:
    if row.problem or not row.crop:
        return probes
    own = {name: probes[name] for name in (row.file, row.image) if name and name in probes}
    return own | {row.file: cropped(row, probes[row.file])}


def _without(train: list[Row], held_out: list[Row], probes: Mapping[str, Probe]) -> list[Row]:
    """The rows that share no frame with a held-out one. A job that validates on all its training data keeps it."""
    if not held_out:
        return train
    spans = defaultdict(list)
    for row in held_out:
        if not row.problem:
            spans[_content(row, probes)].append(row.span)
    kept = []
    shared = Tally()
    for row in train:
        if any(_overlap(row.span, span) for span in spans.get(_content(row, probes), ())):
            shared.add("{} of data.path are in eval.path too, and are not trained on", row.file)
        else:
            kept.append(row)
    if not kept:
        return train
    for line in shared.lines():
        note(line)
    return kept


def _content(row: Row, probes: Mapping[str, Probe]) -> str:
    """The same for every link to a file and every copy of it. A file that cannot be decoded has only its name."""
    probe = probes.get(row.file)
    return probe.digest if probe and probe.digest else row.file


def _overlap(one: tuple[int, int | None], other: tuple[int, int | None]) -> bool:
    return one[0] < (other[1] or math.inf) and other[0] < (one[1] or math.inf)


def _probes_file(cache: Path, sources: list[Path]) -> Path:
    return cache / "media" / "probes" / f"{name_of(*map(str, sources))}.jsonl"
