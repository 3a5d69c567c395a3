"""Finds, decodes and buckets the images and videos of a job, for `xb check` and for the start of a run.

This needs no weights and no accelerator. Each file is listed with its captions (`MediaRow`), decoded to find its size
and length (`Probe`), and then cut into clips with one caption each (`Example`).
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from xbackend.data.builtin import REHEARSAL
from xbackend.data.cache import cache_folder, cache_key
from xbackend.data.media.buckets import Buckets, Example, UnusableFileError
from xbackend.data.media.caption_encoding import looks_garbled
from xbackend.data.media.file_rules import uses_legacy_rules
from xbackend.data.media.generated import write_rehearsal_data
from xbackend.data.media.index import probe_files
from xbackend.data.media.listing import MediaLister, Source
from xbackend.data.media.overlap import find_copies, find_near_duplicates, remove_held_out_rows
from xbackend.data.media.probe import Probe
from xbackend.data.media.redundant_files import RedundantFileFilter
from xbackend.data.media.rows import MediaRow
from xbackend.data.media.selection import crop_probe, resolve_frame_span
from xbackend.data.media.summary import Survey
from xbackend.data.samples import split_range
from xbackend.data.split_names import SPLITS, TRAIN, VALIDATION
from xbackend.errors import InputError
from xbackend.job.diffusion_shapes import frame_choices, frame_rate
from xbackend.job.file import JobFile
from xbackend.job.schema import Data
from xbackend.messages import note
from xbackend.spec.diffusion import DiffusionRules

_GARBLED = '{} have a caption that looks garbled. If the captions are not in UTF-8, set data.encoding, such as "gbk"'
_COPIES_OF_HELD_OUT = "{} are trained on, but have a copy among the held-out files. Remove one of the two"
_NEAR_DUPLICATES = "{} are held out, but look like a file that is trained on. Remove one of the two if it is a copy"


class _UsableRow(NamedTuple):
    row: MediaRow
    examples: list[Example]


class _BucketedRows(NamedTuple):
    usable: list[_UsableRow]
    #: The rows that give no example, each with its `skip_reason` set.
    skipped: list[MediaRow]


@dataclass
class _ExampleSplits:
    train: list[Example] = field(default_factory=list)
    validation: list[Example] = field(default_factory=list)
    test: list[Example] = field(default_factory=list)


def survey(file: JobFile, rules: DiffusionRules) -> Survey:
    """Return the examples of the job in `file`, for a model that takes the shapes in `rules`.

    This prints notes about files that are left out, and caches the probes in the job's cache folder.
    """
    return _Surveyor(file, rules).run()


class _Surveyor:
    """Runs the steps of one survey, which all add their notes and warnings to one log."""

    def __init__(self, file: JobFile, rules: DiffusionRules) -> None:
        self._file = file
        self._job = file.job
        self._data = file.job.data
        self._rules = rules

        self._cache = cache_folder(file)
        self._excluded_folders = {self._cache.resolve(), file.path(file.output).resolve()}
        self._lister = MediaLister(self._data, self._excluded_folders, self._resolve_optional_path(self._data.folder))
        self._log = self._lister.log

    def run(self) -> Survey:
        """List the files, decode them, remove the redundant ones, cut the rest into examples, and split those."""
        training_rows = self._list_training_rows()
        eval_rows = self._list_eval_rows()
        probes = self._probe_rows(training_rows + eval_rows)
        self._clear_log_of_used_files(training_rows + eval_rows, probes)

        if not uses_legacy_rules(self._data):
            eval_rows = self._apply_probes(eval_rows, probes)
            training_rows = self._apply_probes(training_rows, probes)
            training_rows = remove_held_out_rows(training_rows, eval_rows, probes)
        for line in self._log.left_out.format_lines():
            note(line)
        self._log_warnings(training_rows + eval_rows, probes)

        training = self._bucket_rows(training_rows, probes)
        evaluation = self._bucket_rows(eval_rows, probes)
        splits = self._split_examples(training.usable, evaluation.usable, probes)
        self._log_overlap(splits)

        result = Survey(
            train=splits.train,
            validation=splits.validation,
            test=splits.test,
            row_count=len(training_rows) + len(eval_rows),
            skipped_rows=training.skipped + evaluation.skipped,
            left_out_files=self._log.left_out.map_files_to_messages(),
            file_warnings=self._log.warnings.format_lines(),
        )
        for line in result.list_resize_notes(self._data):
            note(line)
        return result

    def _resolve_optional_path(self, written: str | None) -> Path | None:
        return self._file.path(written) if written else None

    def _list_training_rows(self) -> list[MediaRow]:
        """Return the rows of every entry of `data.path`, with the job's repeats multiplied in."""
        data = self._data
        if data.path is None:
            raise InputError("the job has no data. Set data.path to a folder, a CSV or JSON Lines manifest, or a list.")
        if len(data.path) > 1 and (data.captions or data.images):
            raise InputError("data.captions and data.images go with one list of files, but data.path has several.")

        rows = []
        for entry in data.path:
            if entry.path == REHEARSAL:
                entry_rows = self._list_generated_rows("data.path")
            else:
                source = Source(
                    key="data.path",
                    path=self._file.path(entry.path),
                    caption_list=self._resolve_optional_path(data.captions),
                    image_list=self._resolve_optional_path(data.images),
                    has_repeats=bool(entry.repeats),
                )
                entry_rows = self._lister.list_rows(source)

            repeats = entry.repeats or data.repeats
            rows += [replace(row, repeats=row.repeats * repeats) for row in entry_rows]
        return rows

    def _list_eval_rows(self) -> list[MediaRow]:
        """Return the rows of `eval.path`, or an empty list if the job has none."""
        settings = self._job.eval
        if not settings.path:
            return []
        if settings.path == REHEARSAL:
            return self._list_generated_rows("eval.path")

        source = Source("eval.path", self._file.path(settings.path), self._resolve_optional_path(settings.captions))
        return self._lister.list_rows(source)

    def _list_generated_rows(self, key: str) -> list[MediaRow]:
        """Return the rows of the generated data set for `--rehearse`, which is read with the default settings."""
        folder = write_rehearsal_data(self._cache, is_video=self._rules.frame_step is not None)
        return MediaLister(Data(), self._excluded_folders).list_rows(Source(key, folder))

    def _get_conditioning_image(self, row: MediaRow) -> str | None:
        """Return the row's conditioning image, or None if it has none or the model takes none."""
        return row.conditioning_image if self._rules.needs_image else None

    def _probe_rows(self, rows: Sequence[MediaRow]) -> dict[str, Probe]:
        """Return the probe of every file that `rows` need, from the cache or by decoding.

        Except under the legacy rules, a file with unreliable colours gets a `skip_reason`.
        """
        files: list[str] = []
        for row in rows:
            if not row.skip_reason:
                files += filter(None, (row.file, self._get_conditioning_image(row)))

        sources = [str(self._file.path(entry.path)) for entry in self._data.path or ()]
        cache_path = self._cache / "media" / "probes" / f"{cache_key(*sources)}.jsonl"
        probes = probe_files(dict.fromkeys(files), cache_path, self._job.prepare.file_timeout_seconds)

        if not uses_legacy_rules(self._data):
            for file, probe in probes.items():
                if probe.colour_problem:
                    probes[file] = Probe(skip_reason=probe.colour_problem)
        return probes

    def _clear_log_of_used_files(self, rows: Sequence[MediaRow], probes: Mapping[str, Probe]) -> None:
        """Withdraw the messages about files that one of the job's paths left out, but another one uses."""
        used = {row.file for row in rows}
        used.update(probes, self._log.text_files_read, self._log.split_lists_read)
        normalised = set(map(os.path.normpath, used))

        self._log.left_out.remove_files(used | normalised)
        self._log.warnings.remove_files(self._log.text_files_read - set(probes))

    def _apply_probes(self, rows: Sequence[MediaRow], probes: Mapping[str, Probe]) -> list[MediaRow]:
        """Remove masks, covers and copies from `rows`, and convert each row's requested span to frame numbers."""
        trains_on_images = 1 in frame_choices(self._data, self._rules)
        is_resampled = frame_rate(self._data, self._rules) is not None
        redundant_files = RedundantFileFilter(probes, self._log, trains_on_images=trains_on_images)

        resolved_rows = []
        for row in redundant_files.filter_rows(rows):
            if not row.skip_reason:
                row = resolve_frame_span(row, probes[row.file], is_resampled=is_resampled)
            resolved_rows.append(row)
        return resolved_rows

    def _log_warnings(self, rows: Sequence[MediaRow], probes: Mapping[str, Probe]) -> None:
        """Log warnings about captions that seem to be in the wrong encoding, and those that decoding produced."""
        if not self._job.is_set("data.encoding"):
            for row in rows:
                if any(map(looks_garbled, row.captions)):
                    self._log.warnings.add(_GARBLED, row.file)

        for file, probe in probes.items():
            if probe.warning:
                self._log.warnings.add("{} " + probe.warning, file)

    def _bucket_rows(self, rows: Sequence[MediaRow], probes: Mapping[str, Probe]) -> _BucketedRows:
        """Cut each row's file into examples, and separate the rows that give none."""
        buckets = Buckets(self._data, self._rules)
        usable = []
        skipped = []
        for row in rows:
            if row.skip_reason:
                skipped.append(row)
                continue

            probe = probes[row.file]
            if row.crop:
                probe = crop_probe(probe, row.crop)

            image = self._get_conditioning_image(row)
            image_probe = None
            if image:
                # A row that is its own conditioning image applies its crop to both.
                image_probe = probe if image == row.file else probes[image]

            try:
                usable.append(_UsableRow(row, buckets.make_examples(row, probe, image_probe)))
            except UnusableFileError as error:
                skipped.append(replace(row, skip_reason=str(error)))
        return _BucketedRows(usable, skipped)

    def _split_examples(
        self, training_rows: Sequence[_UsableRow], eval_rows: Sequence[_UsableRow], probes: Mapping[str, Probe]
    ) -> _ExampleSplits:
        """Divide the examples of data.path by the ratios in `data.split`. Those of eval.path are for validation."""
        # Splitting by content hash keeps all clips and all copies of a file in the same split.
        digests = sorted({probes[row.file].digest for row, _ in training_rows})
        ranges = split_range(len(digests), self._data.split)
        split_by_digest = {}
        for split, positions in zip(SPLITS, ranges, strict=False):
            for position in positions:
                split_by_digest[digests[position]] = split

        splits = _ExampleSplits()
        for _, examples in eval_rows:
            splits.validation += examples

        for row, examples in training_rows:
            split = split_by_digest[probes[row.file].digest]
            if split == TRAIN:
                for example in examples:
                    splits.train += [example] * row.repeats
            elif split == VALIDATION:
                splits.validation += examples
            else:
                splits.test += examples
        return splits

    def _log_overlap(self, splits: _ExampleSplits) -> None:
        """Warn about held-out pictures that are trained on under another name, or in another format."""
        trained = {example.clip.file: example.clip.probe for example in splits.train}
        for file in find_copies(trained, self._log.held_out_files):
            self._log.warnings.add(_COPIES_OF_HELD_OUT, file)

        evaluated = {example.clip.file: example.clip.probe for example in splits.validation + splits.test}
        for file in find_near_duplicates(trained.values(), evaluated):
            self._log.warnings.add(_NEAR_DUPLICATES, file)
