"""The data reader of the chat task, which encodes a job's rows and reports on them. The DPO task's reader extends it.

The package `rows` does the steps.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from xbackend.data.cache import cache_folder
from xbackend.data.reader import DataReader
from xbackend.data.samples import PreparedData
from xbackend.data.split_names import TRAIN
from xbackend.data.summary import describe_untrained_files, source_as_json
from xbackend.data.tokenizing import translate_cache_errors
from xbackend.errors import InputError
from xbackend.job.file import JobFile
from xbackend.job.model import ResolvedModel
from xbackend.job.review import CheckReport
from xbackend.job.schema import Job
from xbackend.messages import note

from .conversation import Conversation
from .packing import write_packs
from .rows.cache import RowKind
from .rows.converter import RowConverter
from .rows.data import RowData, find_share
from .rows.display import report_samples
from .rows.report import (
    describe_samples,
    describe_sources,
    describe_unread_columns,
    explain_lack_of_rows,
    find_row_warnings,
)
from .rows.sources import RowSource, prepare_row_sources
from .template.chat_template import ChatTemplate, EncodedConversation, TemplateFailure, open_chat_template


class _Conversations(RowKind[Conversation]):
    noun = "conversation"
    side_names = ("",)

    def convert(self, converter: RowConverter, values: Mapping[str, object]) -> Conversation | None:
        return converter.read_conversation(values)

    def encode(
        self, template: ChatTemplate, examples: Sequence[Conversation]
    ) -> list[list[EncodedConversation] | TemplateFailure]:
        results = template.encode(examples)
        return [result if isinstance(result, TemplateFailure) else [result] for result in results]


class ChatReader(DataReader):
    """Reads conversations. They are encoded into the cache, on the host."""

    kind: RowKind[Any] = _Conversations()

    def prepare(self, file: JobFile, model: ResolvedModel) -> RowData:
        sources = prepare_row_sources(file, model, self.kind, open_chat_template(file, model))
        _require_rows(sources, file.job)
        for source in sources:
            for text in describe_untrained_files(source.report) + describe_unread_columns(source):
                note(text)
        for text in find_row_warnings(sources, file.job):
            note(f"warning: {text}")
        return self.make_data(file, sources)

    def find_weight_warnings(self, file: JobFile, model: ResolvedModel, weights: Path) -> list[str]:
        # This imports torch, which a job with random weights does not need here.
        from .end_token import find_end_token_warnings

        return find_end_token_warnings(file, model, weights)

    def describe(self, job: Job, model: ResolvedModel, data: PreparedData, newly_encoded: int) -> list[str]:
        assert isinstance(data, RowData)
        return [*describe_sources(data.sources), describe_samples(data, job, self.kind.noun)]

    def check(self, file: JobFile, model: ResolvedModel, global_batch_size: int | None, report: CheckReport) -> None:
        """Encode the rows, and add their counts, the warnings and the samples that were asked for to `report`."""
        template = open_chat_template(file, model)
        sources = prepare_row_sources(file, model, self.kind, template)
        report.corpora += [source_as_json(source.report) for source in sources]
        report.summary += describe_sources(sources)
        _require_rows(sources, file.job)
        for warning in find_row_warnings(sources, file.job):
            report.add("warning", warning)

        data = self.make_data(file, sources)
        report.summary.append(describe_samples(data, file.job, self.kind.noun))
        if report.samples_to_show:
            report_samples(data.splits_in_order(file.job).train, template.tokenizer, self.kind.side_names, report)

    def make_data(self, file: JobFile, sources: Sequence[RowSource]) -> RowData:
        """Return what the workers are sent. With `data.packing`, the training rows are packed here."""
        job = file.job
        if not job.data.packing:
            return RowData(sources)

        packs = []
        with translate_cache_errors(cache_folder(file)):
            for source in RowData(sources).training_sources:
                stored = source.rows_by_split[TRAIN]
                packs.append(write_packs(stored, len(find_share(stored, job, TRAIN)), job.data.seq_len))
        return RowData(sources, packs)


def _require_rows(sources: Sequence[RowSource], job: Job) -> None:
    """Raise InputError if a path has no row left for training, or `eval.path` has none at all."""
    for source in sources:
        for split, stored in source.rows_by_split.items():
            is_needed = split == TRAIN or source.report.job_key == "eval.path"
            if is_needed and stored.count_rows() == 0:
                raise InputError(explain_lack_of_rows(source, split, job.data.seq_len))
