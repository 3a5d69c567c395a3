"""Implements the `DataReader` interface for diffusion jobs, whose data are images and videos with captions.

`xb check`, `xb prepare` and the start of a run call the reader before any worker starts.
"""

from xbackend.data.media.plan import EncodedMedia, prepare_media
from xbackend.data.media.survey_report import format_bucket_table
from xbackend.data.reader import DataReader
from xbackend.data.samples import PreparedData
from xbackend.job.file import JobFile
from xbackend.job.model import ResolvedModel
from xbackend.job.review import CheckReport
from xbackend.job.schema import Job

from .check_components import check_components, require_sampling_and_export_components
from .check_media import check_media
from .spec import get_diffusion_rules


class MediaReader(DataReader):
    """Lists and probes the files on the host. Workers then encode them into the cache, on their devices."""

    encoding_worker = "xbackend.diffusion.encode:prepare_worker"

    def prepare(self, file: JobFile, model: ResolvedModel) -> EncodedMedia:
        """List, decode and bucket the job's files. Nothing is encoded yet."""
        return prepare_media(file, model, get_diffusion_rules(model.sizes))

    def require_models(self, job: Job, model: ResolvedModel) -> None:
        """Raise InputError if a component that sampling or the export will need is missing."""
        require_sampling_and_export_components(job, model)

    def check_models(self, file: JobFile, model: ResolvedModel, report: CheckReport) -> None:
        """Add missing or mismatched model components to `report`."""
        check_components(file.job, model, report)

    def check(self, file: JobFile, model: ResolvedModel, global_batch_size: int | None, report: CheckReport) -> None:
        """Add the job's buckets and unusable files to `report`."""
        # Bucketing needs valid sizes and lengths. If the job has invalid ones, they have been reported already.
        if not any(model.task.problems(file.job, model.sizes)):
            check_media(file, model, global_batch_size, report)

    def count_unencoded(self, job: Job, data: PreparedData) -> int:
        """Return how many of the job's cache entries do not exist yet."""
        assert isinstance(data, EncodedMedia)
        return sum(not path.exists() for path in data.list_cache_entries(job))

    def describe(self, job: Job, model: ResolvedModel, data: PreparedData, newly_encoded: int) -> list[str]:
        """Return the summary lines of `xb prepare`: the table of buckets, and the size of the cache."""
        assert isinstance(data, EncodedMedia)
        entries = data.list_cache_entries(job)
        megabytes = sum(path.stat().st_size for path in entries) / 1e6
        rules = get_diffusion_rules(model.sizes)
        table = format_bucket_table(
            data.survey, rules, batch=None, caption_tokens=data.caption_tokens, last_batch=job.data.last_batch
        )
        return [
            *table,
            f"Encoded {newly_encoded:,} entries and found {len(entries) - newly_encoded:,} cached: "
            f"{megabytes:,.1f} MB in {data.cache.folder}",
        ]
