"""`xb check` for text: what is read and left out, and samples as the model will see them."""

from xbackend.data.sources import job_tokenizer, prepare_sources
from xbackend.data.summary import source_as_json
from xbackend.data.tokenizer import Tokenizer
from xbackend.data.tokens import TokenData
from xbackend.errors import InputError
from xbackend.job.file import JobFile
from xbackend.job.model import ResolvedModel
from xbackend.job.review import CheckReport


def check_corpora(file: JobFile, model: ResolvedModel, report: CheckReport) -> None:
    data = TokenData(prepare_sources(file, model), model.sizes.vocabulary)
    report.corpora += map(source_as_json, data.sources)
    for warning in data.warnings(file.job):
        report.add("warning", warning)
    report.summary += data.describe(file.job)
    if not report.show:
        return
    tokenizer = _tokenizer_for(data, file, model)
    samples = data.splits(file.job).train
    for index in range(min(report.show, len(samples))):
        tokens = samples[index]["tokens"].tolist()
        text = tokenizer.decode(tokens) if tokenizer else None
        report.samples.append({"origin": samples.origin(index), "tokens": tokens, "text": text})
        # As a literal, the text shows its line ends and odd spaces, and cannot command the terminal.
        shown = str(tokens) if text is None else repr(text)
        report.summary += [f"Sample {index + 1}, from {samples.origin(index)}:", f"  {shown}"]


def _tokenizer_for(data: TokenData, file: JobFile, model: ResolvedModel) -> Tokenizer | None:
    """Token files need no tokenizer, so their job may have none."""
    if file.job.data.tokenizer or any(corpus.from_text for corpus in data.corpora):
        return job_tokenizer(file, model)
    if not model.location:
        return None
    try:
        return job_tokenizer(file, model)
    except InputError:
        return None
