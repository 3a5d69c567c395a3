"""A diffusion job's data, ready for its workers: the examples, and where each one's encodings belong."""

import functools
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from xbackend.data.builtin import REHEARSAL
from xbackend.data.cache import cache_folder, name_of
from xbackend.data.media.buckets import Clip, Example
from xbackend.data.media.cache import MediaCache, open_cache, read_entry
from xbackend.data.media.decode import probe, reason
from xbackend.data.media.generated import write_generated
from xbackend.data.media.order import BucketEpochs, FixedNoise, never_drawn
from xbackend.data.media.survey import Survey, survey
from xbackend.data.samples import Splits, Values
from xbackend.errors import InputError
from xbackend.job.diffusion_shapes import sample_shape
from xbackend.job.file import JobFile
from xbackend.job.model import ResolvedModel
from xbackend.job.schema import Job
from xbackend.messages import note
from xbackend.spec.diffusion import VAE, DiffusionRules, Shape

_LISTED = 20


@dataclass(frozen=True)
class EncodedMedia:
    survey: Survey
    cache: MediaCache
    caption_tokens: int
    #: The frames that `sample.prompts` start from.
    sample_images: Sequence[Clip]
    parts: tuple[str, ...]

    @property
    def text_encoders(self) -> list[str]:
        return [name for name in self.cache.encoders if name != VAE]

    def splits(self, job: Job) -> Splits:
        load = functools.partial(self._load, job)
        held_out = (
            FixedNoise(examples, job.eval.noise_levels, job.global_batch_size, load, len(self.parts) or 1)
            if examples
            else None
            for examples in self._held_out(job)
        )
        return Splits(self._epochs(job), *held_out, parts=self.parts)

    def digest(self, job: Job, count: int) -> str:
        """Of the files and captions, since the encodings differ by rounding between machines."""
        epochs = self._epochs(job)
        first = [epochs.example(position) for position in range(count)]
        contents = [(e.clip.content, e.caption, e.image and e.image.content) for e in first]
        if epochs.carries_over:  # The order depends on the batch, and an epoch's length does not show it.
            return name_of(len(epochs), contents, job.global_batch_size)
        return name_of(len(epochs), contents)

    def fingerprint(self, job: Job) -> str:
        contents = [(e.clip.content, e.caption, e.image and e.image.content) for e in self.survey.train]
        return name_of(contents)

    def aligned(self, job: Job, position: int) -> int:
        return position + -position % job.global_batch_size

    def clips(self, job: Job) -> dict[Path, tuple[Clip, int | None]]:
        """Every entry of latents that the job reads, with its pixels and how many noised copies it stacks."""
        draws, examples = job.diffusion.image_noise_draws, self._examples(job)
        wanted: list[tuple[Clip, int | None]] = [(example.clip, None) for example in examples]
        wanted += [(example.image, draws) for example in examples if example.image]
        return {
            self.cache.latents(*entry): entry for entry in (*wanted, *((clip, None) for clip in self.sample_images))
        }

    def captions(self, job: Job, encoder: str) -> dict[Path, str]:
        texts = [example.caption for example in self._examples(job)] + [""] * _drops_to_empty(job)
        texts += job.sample.prompts and [*job.sample.prompts, job.sample.negative_prompt]
        return {self.cache.caption(encoder, text): text for text in dict.fromkeys(texts)}

    def entries(self, job: Job) -> list[Path]:
        return [*self.clips(job), *(path for name in self.text_encoders for path in self.captions(job, name))]

    def embeddings(self, text: str) -> Values:
        return {name: read_entry(self.cache.caption(name, text)) for name in self.text_encoders}

    def _epochs(self, job: Job) -> BucketEpochs:
        seed = job.train.seed if job.data.shuffle else None
        load = functools.partial(self._load, job)
        return BucketEpochs(
            self.survey.train, load, batch=job.global_batch_size, seed=seed, last_batch=job.data.last_batch
        )

    def _held_out(self, job: Job) -> list[list[Example]]:
        parts = (self.survey.validation, self.survey.test)
        return [sorted(part, key=lambda example: example.clip.probe.digest)[: job.eval.max_samples] for part in parts]

    def _examples(self, job: Job) -> list[Example]:
        distinct = {id(example): example for example in self.survey.train}
        return [*distinct.values(), *(example for part in self._held_out(job) for example in part)]

    @functools.cached_property
    def _empty(self) -> Values:
        return {f"empty.{name}": embedding for name, embedding in self.embeddings("").items()}

    def _load(self, job: Job, example: Example) -> Values:
        values = {"latents": read_entry(self.cache.latents(example.clip)), **self.embeddings(example.caption)}
        if example.image:
            values["image"] = read_entry(self.cache.latents(example.image, job.diffusion.image_noise_draws))
        return {**values, **self._empty} if _drops_to_empty(job) else values


def _drops_to_empty(job: Job) -> bool:
    return job.diffusion.caption_dropout > 0 and job.diffusion.dropped_caption == "empty"


def first_frame(key: str, path: Path, shape: Shape, timeout: float) -> Clip:
    """An image for a sample to start from."""
    try:
        found = probe(str(path), time.monotonic() + timeout)
    except OSError as error:
        raise InputError(f"{key}: {path} cannot be read ({reason(error)}).") from None
    if found.problem:
        raise InputError(f"{key}: {path} cannot be used: {found.problem}.")
    return Clip(str(path), found, shape._replace(frames=1))


def sample_images(file: JobFile, rules: DiffusionRules) -> list[Clip]:
    job = file.job
    shape, paths = sample_shape(job.sample, job.data, rules), job.sample.images * rules.needs_image
    files = [
        min(write_generated(cache_folder(file), is_video=False).glob("*.png")) if path == REHEARSAL else file.path(path)
        for path in paths
    ]
    return [first_frame("sample.images", path, shape, job.prepare.file_timeout_seconds) for path in files]


def _report_dropped_buckets(found: Survey, job: Job) -> None:
    """`xb prepare` may not know the batch."""
    dropped = never_drawn(found.train, job.train.global_batch_size or 1, job.data.last_batch)
    if dropped is None:
        return
    message, is_most = dropped
    if is_most:
        raise InputError(f"{message}.")
    note(f"warning: {message}")


def prepare_media(file: JobFile, model: ResolvedModel, rules: DiffusionRules) -> EncodedMedia:
    """Find and check the files. The workers encode them."""
    job, found = file.job, survey(file, rules)
    for line in (*found.skipped[:_LISTED], *found.warnings(job.data)):
        note(line)
    if len(found.skipped) > _LISTED:
        note(f"{len(found.skipped) - _LISTED:,} more files are skipped: `xb check` lists them all")
    if problem := found.problem(job, rules):
        raise InputError(problem)
    _report_dropped_buckets(found, job)
    tokens, images = job.data.caption_tokens or rules.caption_tokens, sample_images(file, rules)
    return EncodedMedia(
        found, open_cache(cache_folder(file), job, model, tokens), tokens, images, rules.evaluated_apart
    )
