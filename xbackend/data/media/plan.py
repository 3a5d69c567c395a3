"""Prepares a diffusion job's data for its workers: the examples, and the cache paths of their encodings.

`prepare_media` examines the files and returns an `EncodedMedia`. The workers use it first to encode whatever is missing
from the cache, and then to read batches.
"""

import functools
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from xbackend.data.builtin import REHEARSAL
from xbackend.data.cache import cache_folder, cache_key
from xbackend.data.media.buckets import Clip, Example
from xbackend.data.media.cache import MediaCache, open_cache, read_entry
from xbackend.data.media.container import describe_error
from xbackend.data.media.generated import write_rehearsal_data
from xbackend.data.media.order import BucketedTrainingDataset, EvaluationDataset, find_dropped_buckets
from xbackend.data.media.probe import probe_file
from xbackend.data.media.summary import Survey
from xbackend.data.media.survey import survey
from xbackend.data.samples import PreparedData, Splits, Values
from xbackend.errors import InputError
from xbackend.job.diffusion_shapes import sample_shape
from xbackend.job.file import JobFile
from xbackend.job.model import ResolvedModel
from xbackend.job.schema import Job
from xbackend.messages import note
from xbackend.spec.diffusion import VAE, DiffusionRules, Shape

_MAX_SKIPPED_FILES_LISTED = 20


class LatentsRequest(NamedTuple):
    """What the VAE encodes into one entry of the cache."""

    clip: Clip
    #: For a conditioning image, how many differently noised copies the entry stacks. None encodes it without noise.
    noised_copies: int | None = None


@dataclass(frozen=True)
class EncodedMedia(PreparedData):
    """A job's examples, found and checked. It is sent to every worker, which fills the cache and reads from it."""

    survey: Survey
    cache: MediaCache
    caption_tokens: int
    #: The conditioning image of each of `sample.prompts`. This is empty unless the model is image-to-video.
    sample_images: Sequence[Clip]
    #: The parts of the objective that each get a validation loss of their own.
    objective_parts: tuple[str, ...]

    @property
    def text_encoders(self) -> list[str]:
        return [name for name in self.cache.encoders if name != VAE]

    def splits(self, job: Job) -> Splits:
        """Return the data sets for training, validation and testing, which read from the cache."""
        return Splits(
            train=self._build_training_set(job),
            validation=self._build_evaluation_set(job, self.survey.validation),
            test=self._build_evaluation_set(job, self.survey.test),
            parts=self.objective_parts,
        )

    def digest(self, job: Job, count: int) -> str:
        """Return a hash of the epoch's length and the first `count` samples, which a checkpoint stores.

        It covers the files and captions, and not their encodings, which differ by rounding between machines.
        """
        training_set = self._build_training_set(job)
        contents = [_get_content_key(training_set.get_example(position)) for position in range(count)]
        if training_set.carries_over:
            # The order then depends on the batch, and the epoch's length does not show that.
            return cache_key(len(training_set), contents, job.global_batch_size)
        return cache_key(len(training_set), contents)

    def fingerprint(self, job: Job) -> str:
        """Return a hash that changes with any training file, caption or repeat, but not if files are moved."""
        return cache_key([_get_content_key(example) for example in self.survey.train])

    def aligned(self, job: Job, position: int) -> int:
        """Round a count of samples up to whole batches, since an update may not straddle two buckets."""
        padding = -position % job.global_batch_size
        return position + padding

    def list_latent_entries(self, job: Job) -> dict[Path, LatentsRequest]:
        """Return the path of every latents file that the job reads, mapped to the clip that is encoded into it."""
        examples = self._list_used_examples(job)
        noised_copies = job.diffusion.image_noise_draws

        requests = [LatentsRequest(example.clip) for example in examples]
        requests += [
            LatentsRequest(example.conditioning_frame, noised_copies)
            for example in examples
            if example.conditioning_frame
        ]
        requests += [LatentsRequest(image) for image in self.sample_images]
        return {self.cache.get_latents_path(request.clip, request.noised_copies): request for request in requests}

    def list_caption_entries(self, job: Job, encoder: str) -> dict[Path, str]:
        """Return the path of every embedding by the text encoder `encoder` that the job reads, mapped to its text."""
        texts = [example.caption for example in self._list_used_examples(job)]
        if _needs_empty_caption(job):
            texts.append("")
        if job.sample.prompts:
            texts += [*job.sample.prompts, job.sample.negative_prompt]
        return {self.cache.get_embedding_path(encoder, text): text for text in dict.fromkeys(texts)}

    def list_cache_entries(self, job: Job) -> list[Path]:
        """Return every file of the cache that the job reads."""
        paths = list(self.list_latent_entries(job))
        for encoder in self.text_encoders:
            paths += self.list_caption_entries(job, encoder)
        return paths

    def read_embeddings(self, text: str) -> Values:
        """Read each text encoder's cached embedding of `text`."""
        return {name: read_entry(self.cache.get_embedding_path(name, text)) for name in self.text_encoders}

    def _build_training_set(self, job: Job) -> BucketedTrainingDataset:
        return BucketedTrainingDataset(
            self.survey.train,
            functools.partial(self._load_example, job),
            batch=job.global_batch_size,
            seed=job.train.seed if job.data.shuffle else None,
            last_batch=job.data.last_batch,
        )

    def _build_evaluation_set(self, job: Job, examples: Sequence[Example]) -> EvaluationDataset | None:
        """Return the evaluation data set for `examples`, or None if there is nothing to evaluate."""
        evaluated = _select_for_evaluation(job, examples)
        if not evaluated:
            return None

        return EvaluationDataset(
            evaluated,
            functools.partial(self._load_example, job),
            levels=job.eval.noise_levels,
            batch=job.global_batch_size,
            part_count=len(self.objective_parts) or 1,
        )

    def _list_used_examples(self, job: Job) -> list[Example]:
        """Return the examples that are trained on or evaluated, without their repeats."""
        # A repeated example appears several times as the same object.
        distinct = {id(example): example for example in self.survey.train}
        return [
            *distinct.values(),
            *_select_for_evaluation(job, self.survey.validation),
            *_select_for_evaluation(job, self.survey.test),
        ]

    @functools.cached_property
    def _empty_embeddings(self) -> Values:
        """The embeddings of the empty caption, for caption dropout, under keys such as `empty.text_encoder`."""
        return {f"empty.{name}": embedding for name, embedding in self.read_embeddings("").items()}

    def _load_example(self, job: Job, example: Example) -> Values:
        """Read an example's latents and embeddings from the cache."""
        values = {"latents": read_entry(self.cache.get_latents_path(example.clip))}
        values.update(self.read_embeddings(example.caption))
        if example.conditioning_frame:
            values["image"] = read_entry(
                self.cache.get_latents_path(example.conditioning_frame, job.diffusion.image_noise_draws)
            )
        if _needs_empty_caption(job):
            values.update(self._empty_embeddings)
        return values


def _get_content_key(example: Example) -> tuple[object, ...]:
    """Return everything that determines a sample. Checkpoints store a hash of its repr, so that must not change."""
    image_content = example.conditioning_frame.content_key if example.conditioning_frame else None
    return example.clip.content_key, example.caption, image_content


def _select_for_evaluation(job: Job, examples: Sequence[Example]) -> list[Example]:
    """Return up to `eval.max_samples` examples. They are chosen by content, so that renaming files changes nothing."""
    by_content = sorted(examples, key=lambda example: example.clip.probe.digest)
    return by_content[: job.eval.max_samples]


def _needs_empty_caption(job: Job) -> bool:
    return job.diffusion.caption_dropout > 0 and job.diffusion.dropped_caption == "empty"


def prepare_media(file: JobFile, model: ResolvedModel, rules: DiffusionRules) -> EncodedMedia:
    """Find and check a job's files, and report what is skipped. The workers encode them later."""
    job = file.job
    surveyed = survey(file, rules)
    _report_files(surveyed, job)

    problem = surveyed.find_problem(job, rules)
    if problem:
        raise InputError(problem)
    _report_dropped_buckets(surveyed, job)

    images = load_sample_images(file, rules)
    caption_tokens = job.data.caption_tokens or rules.caption_tokens
    return EncodedMedia(
        survey=surveyed,
        cache=open_cache(cache_folder(file), job, model, caption_tokens=caption_tokens),
        caption_tokens=caption_tokens,
        sample_images=images,
        objective_parts=rules.separately_evaluated_parts,
    )


def _report_files(surveyed: Survey, job: Job) -> None:
    """Print the first skipped files with their reasons, and all warnings about the files that are used."""
    skipped = surveyed.skip_messages
    for message in skipped[:_MAX_SKIPPED_FILES_LISTED]:
        note(message)
    for message in surveyed.list_warnings(job.data):
        note(message)

    unlisted_count = len(skipped) - _MAX_SKIPPED_FILES_LISTED
    if unlisted_count > 0:
        note(f"{unlisted_count:,} more files are skipped: `xb check` lists them all")


def _report_dropped_buckets(surveyed: Survey, job: Job) -> None:
    """Warn about buckets that are never trained on, or raise InputError if they contain most of the samples."""
    # The global batch size may be unknown in `xb prepare`.
    batch = job.train.global_batch_size or 1
    dropped = find_dropped_buckets(surveyed.train, batch, job.data.last_batch)
    if dropped is None:
        return

    if dropped.is_majority:
        raise InputError(f"{dropped.message}.")
    note(f"warning: {dropped.message}")


def load_sample_images(file: JobFile, rules: DiffusionRules) -> list[Clip]:
    """Return the frames that `sample.prompts` start from. A model that takes no image has none."""
    job = file.job
    shape = sample_shape(job.sample, job.data, rules)
    if not rules.needs_image:
        return []

    clips = []
    for written in job.sample.images:
        if written == REHEARSAL:
            generated = write_rehearsal_data(cache_folder(file), is_video=False)
            path = min(generated.glob("*.png"))
        else:
            path = file.path(written)
        clips.append(load_conditioning_image("sample.images", path, shape, timeout=job.prepare.file_timeout_seconds))
    return clips


def load_conditioning_image(key: str, path: Path, shape: Shape, timeout: float) -> Clip:
    """Return the image at `path` as the first frame of a sample of `shape`. Errors name the setting `key`."""
    try:
        probe = probe_file(str(path), deadline=time.monotonic() + timeout)
    except OSError as error:
        raise InputError(f"{key}: {path} cannot be read ({describe_error(error)}).") from None

    if probe.skip_reason:
        raise InputError(f"{key}: {path} cannot be used: {probe.skip_reason}.")
    return Clip(str(path), probe, shape._replace(frames=1))
