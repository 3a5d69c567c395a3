"""Scores a run's samples with its starting model, and keeps the results in the data cache.

A cache entry is keyed by everything that a score depends on: the starting weights, the samples, and the arithmetic. A
missing or damaged entry only costs time, because a resumed run loads its starting weights again to replace it.
"""

import functools
import time
import zipfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from xbackend.backend import Backend
from xbackend.data.cache import cache_key, unwritable_cache_error
from xbackend.data.samples import Splits, digest_first_samples
from xbackend.engines.base import Engine
from xbackend.family import Family
from xbackend.files.atomic import atomic_write
from xbackend.files.digests import user_cache
from xbackend.messages import note
from xbackend.rundir.manifest import ModelRecord
from xbackend.rundir.metrics import Metrics
from xbackend.runplan import Setup
from xbackend.training.starting_scores import ScoreTable, ScoringPass

_SECONDS_BETWEEN_SAVES = 60
#: The parts of a job that decide how a score is rounded, or in which micro-batch it is computed.
_ARITHMETIC_KEYS: dict[str, set[str] | bool] = {
    "train": {"precision", "micro_batch_size", "global_batch_size", "seed"},
    "parallel": True,
    "memory": {"frozen_dtype"},
    "backend": {"tf32", "fused_kernels"},
}


class StartingScores:
    """The starting model's scores for a run's data sets. For a family without scores, there is nothing to compute.

    Every rank constructs this at the same point, since rank 0 reads the cache for all.

    Args:
        record: The run's model and its starting weights.
        training_samples: How many samples the run will have drawn at its end. With 0, none of them is scored.
    """

    def __init__(
        self,
        setup: Setup,
        record: ModelRecord,
        *,
        family: Family,
        backend: Backend,
        splits: Splits,
        training_samples: int,
    ) -> None:
        self._family = family
        self._backend = backend
        self._passes: dict[Path, ScoringPass] = {}
        self._last_save = time.monotonic()
        #: The data sets, whose samples have their scores once `compute` has run.
        self.splits = splits
        #: The time that `compute` took, as `reference_seconds`, if it had anything to do.
        self.metrics: Metrics = {}
        if not family.score_count:
            return

        for name in ("train", "validation", "test"):
            dataset = getattr(splits, name)
            is_held_out = name != "train"
            if not dataset or not (is_held_out or training_samples):
                continue
            if is_held_out:
                data_key = digest_first_samples(dataset, len(dataset))
            else:
                data_key = cache_key(setup.data_fingerprint, setup.data_digest, setup.job.data.model_dump())

            file = _find_cache_file(setup, record, data_key)
            scoring_pass = ScoringPass(
                job=setup.job,
                dataset=dataset,
                table=self._read_on_all_ranks(file),
                sample_count=len(dataset) if is_held_out else training_samples,
                is_held_out=is_held_out,
            )
            # The validation and test sets share one pass if they have the same samples.
            scoring_pass = self._passes.setdefault(file, scoring_pass)
            self.splits = replace(self.splits, **{name: scoring_pass.scored_dataset})  # type: ignore[arg-type]

    @property
    def is_complete(self) -> bool:
        """Whether the cache had every score, so that the starting weights are not needed."""
        return all(each.table.updates >= each.total_updates for each in self._passes.values())

    def compute(self, engine: Engine, report_progress: Callable[[], None]) -> None:
        """Compute and cache the missing scores. The engine must have the starting weights."""

        def after_update(file: Path) -> None:
            report_progress()
            if time.monotonic() - self._last_save > _SECONDS_BETWEEN_SAVES:
                scoring_pass = self._passes[file]
                note(f"scored {scoring_pass.table.updates:,} of {scoring_pass.total_updates:,} batches")
                self._save(file)

        if self.is_complete:
            return
        note("scoring the samples with the starting model, which is the reference")
        started = time.perf_counter()
        for file, scoring_pass in self._passes.items():
            on_update = functools.partial(after_update, file)
            scoring_pass.run(self._family, engine.score, dp_rank=engine.dp_rank, after_update=on_update)
            self._save(file)
        self.metrics = {"reference_seconds": time.perf_counter() - started}

    def _read_on_all_ranks(self, file: Path) -> ScoreTable:
        """Return rank 0's cached table, or an empty one. The ranks must agree, and need not share a cache."""
        tables = [ScoreTable.make_empty(self._family.score_count)]
        if self._backend.rank == 0:
            tables = [_read_table(file) or tables[0]]
        dist.broadcast_object_list(tables, src=0)
        return tables[0]

    def _save(self, file: Path) -> None:
        """On rank 0, write a pass's table to its cache file."""
        self._last_save = time.monotonic()
        if self._backend.rank != 0:
            return
        table = self._passes[file].table
        try:
            with atomic_write(file, suffix=file.suffix) as temporary:
                np.savez(temporary, scores=table.scores, updates=table.updates)
        except OSError as error:
            raise unwritable_cache_error(file.parent, error) from None


def _find_cache_file(setup: Setup, record: ModelRecord, data_key: str) -> Path:
    """Return where the cache keeps the scores of the data that `data_key` identifies."""
    job = setup.job
    key = cache_key(
        setup.model.task.name,
        record.model_dump(mode="json"),
        data_key,
        job.model_dump(mode="json", include=_ARITHMETIC_KEYS),
        job.world_size,
        setup.platform,
        torch.__version__,
    )
    folder = Path(job.data.cache) if job.data.cache else user_cache()
    return folder / "scores" / f"{key}.npz"


def _read_table(file: Path) -> ScoreTable | None:
    """Return the table in a cache file, or None if the file is missing or fails its checksum."""
    try:
        with np.load(file) as arrays:
            return ScoreTable(scores=arrays["scores"], updates=int(arrays["updates"]))
    except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile):
        return None
