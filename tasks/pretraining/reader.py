"""Tokenizing a pretraining job's corpora, and saying what they hold."""

from xbackend.data.reader import DataReader
from xbackend.data.samples import PreparedData
from xbackend.data.sources import load_job_tokenizer, prepare_sources
from xbackend.data.summary import source_as_json
from xbackend.data.tokenizer import Tokenizer
from xbackend.data.tokens import TokenData, prepare_tokens
from xbackend.errors import InputError
from xbackend.job.file import JobFile
from xbackend.job.model import ResolvedModel
from xbackend.job.review import CheckReport
from xbackend.job.schema import Job
from xbackend.secrets import masked_access_tokens


class CorpusReader(DataReader):
    """Reads text files, tables and Megatron's token files. Text is tokenized into the cache, on the host."""

    def prepare(self, file: JobFile, model: ResolvedModel) -> TokenData:
        return prepare_tokens(file, model)

    def describe(self, job: Job, model: ResolvedModel, data: PreparedData, newly_encoded: int) -> list[str]:
        assert isinstance(data, TokenData)
        return data.describe(job)

    def check(self, file: JobFile, model: ResolvedModel, global_batch_size: int | None, report: CheckReport) -> None:
        data = TokenData(prepare_sources(file, model), model.sizes.vocabulary)
        report.corpora += [source_as_json(source) for source in data.sources]
        for warning in data.warnings(file.job):
            report.add("warning", warning)
        report.summary += data.describe(file.job)

        if report.show:
            _show_samples(data, file.job, _tokenizer_for_display(data, file, model), report)


def _show_samples(data: TokenData, job: Job, tokenizer: Tokenizer | None, report: CheckReport) -> None:
    """Add the run's first `report.show` samples to the report: as text, or without a tokenizer as token ids."""
    samples = data.splits(job).train
    for index in range(min(report.show, len(samples))):
        origin = samples.origin(index)
        tokens = samples[index]["tokens"].tolist()
        if tokenizer:
            decoded = tokenizer.decode(tokens)
            text = masked_access_tokens(decoded)
            if text != decoded:
                tokens = None  # The ids would spell the secret out.
                report.add(
                    "warning",
                    f"sample {index + 1}, from {origin}, has an access token, which is hidden here but is trained on. "
                    "Remove it from the data",
                )
            # As a literal, the text shows its line ends and odd spaces, and cannot command the terminal.
            shown = repr(text)
        else:
            text = None
            shown = str(tokens)
        report.samples.append({"origin": origin, "tokens": tokens, "text": text})
        report.summary += [f"Sample {index + 1}, from {origin}:", f"  {shown}"]


def _tokenizer_for_display(data: TokenData, file: JobFile, model: ResolvedModel) -> Tokenizer | None:
    """Return the job's tokenizer, or None for a job that reads only token files and has none."""
    if file.job.data.tokenizer or any(corpus.from_text for corpus in data.corpora):
        return load_job_tokenizer(file, model)
    if not model.location:
        return None
    try:
        return load_job_tokenizer(file, model)
    except InputError:
        return None
