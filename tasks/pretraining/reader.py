"""The data reader of the pretraining task, which tokenizes a job's text and reports on it for `xb check`."""

from xbackend.data.reader import DataReader
from xbackend.data.samples import Dataset, PreparedData
from xbackend.data.sources import prepare_sources
from xbackend.data.summary import source_as_json
from xbackend.data.tokenizer import Tokenizer, load_job_tokenizer
from xbackend.data.tokens import TokenData, prepare_tokens
from xbackend.errors import InputError
from xbackend.job.file import JobFile
from xbackend.job.idle_keys import changed_keys
from xbackend.job.model import ResolvedModel
from xbackend.job.review import CheckReport
from xbackend.job.schema import Job
from xbackend.secrets import mask_access_tokens

from .boundaries import TokenDataWithBoundaries
from .eod_token import find_eod_token
from .spec import find_boundary_keys


class CorpusReader(DataReader):
    """Reads text files, tables and Megatron's token files. Text is tokenized into the cache, on the host."""

    def prepare(self, file: JobFile, model: ResolvedModel) -> TokenData:
        return _with_boundaries(prepare_tokens(file, model), file.job, model)

    def describe(self, job: Job, model: ResolvedModel, data: PreparedData, newly_encoded: int) -> list[str]:
        assert isinstance(data, TokenData)
        return data.describe(job)

    def check(self, file: JobFile, model: ResolvedModel, global_batch_size: int | None, report: CheckReport) -> None:
        """Tokenize the data, and add its file counts, its warnings and the samples that were asked for to `report`."""
        data = TokenData(prepare_sources(file, model), model.sizes.vocabulary)
        data = _with_boundaries(data, file.job, model)
        report.corpora += [source_as_json(source) for source in data.sources]
        for warning in data.find_warnings(file.job):
            report.add("warning", warning)
        report.summary += data.describe(file.job)

        if report.samples_to_show:
            tokenizer = _load_tokenizer_for_display(data, file, model)
            samples = data.splits(file.job).train
            for index in range(min(report.samples_to_show, len(samples))):
                _report_sample(samples, index, tokenizer, report)


def _with_boundaries(data: TokenData, job: Job, model: ResolvedModel) -> TokenData:
    """Return the data with the ends of its documents marked, if the job asks for that."""
    if not find_boundary_keys(job):
        return data
    resets = changed_keys(job, "data", ["reset_attention_mask", "reset_position_ids"])
    if resets and not model.family.separates_documents:
        raise InputError(
            f"the family {model.family.name} cannot keep the documents of a sample apart. "
            f"Leave out {' and '.join(resets)}."
        )
    eod_token = find_eod_token(data, model, job.data.eod_token)
    return TokenDataWithBoundaries(data.sources, data.vocabulary, eod_token)


def _report_sample(samples: Dataset, index: int, tokenizer: Tokenizer | None, report: CheckReport) -> None:
    """Add one sample to the report: as text with access tokens masked, or as token ids if there is no tokenizer."""
    origin = samples.origin(index)
    heading = f"Sample {index + 1}, from {origin}:"
    tokens = samples[index]["tokens"].tolist()
    if tokenizer is None:
        report.samples.append({"origin": origin, "tokens": tokens, "text": None})
        report.summary += [heading, f"  {tokens}"]
        return

    decoded = tokenizer.decode(tokens)
    text = mask_access_tokens(decoded)
    if text != decoded:
        tokens = None  # The ids would reveal the masked secret.
        report.add(
            "warning",
            f"sample {index + 1}, from {origin}, has an access token, which is hidden here but is trained on. "
            "Remove it from the data",
        )
    report.samples.append({"origin": origin, "tokens": tokens, "text": text})
    # `repr` makes line ends visible, and escapes terminal control characters.
    report.summary += [heading, f"  {text!r}"]


def _load_tokenizer_for_display(data: TokenData, file: JobFile, model: ResolvedModel) -> Tokenizer | None:
    """Return the job's tokenizer, or None for a job that reads only token files and has none."""
    if file.job.data.tokenizer or any(corpus.from_text for corpus in data.training_corpora):
        return load_job_tokenizer(file, model)
    if not model.location:
        return None
    try:
        return load_job_tokenizer(file, model)
    except InputError:
        return None
