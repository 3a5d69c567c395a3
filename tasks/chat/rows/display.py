"""Shows a sample for `xb check --show`: its text as the model sees it, with the labelled tokens between marks."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from xbackend.data.samples import Dataset, Values
from xbackend.data.tokenizer import StockTokenizer
from xbackend.job.check_records import SampleRecord
from xbackend.job.review import CheckReport
from xbackend.secrets import mask_access_tokens

from .store import NO_LABEL

OPENING_MARK = "«"
CLOSING_MARK = "»"


class _Document(NamedTuple):
    """A conversation, or one side of a pair, with its last token, which is only a label."""

    tokens: list[int]
    is_label: list[bool]


def report_samples(samples: Dataset, tokenizer: StockTokenizer, side_names: Sequence[str], report: CheckReport) -> None:
    """Add the first `report.samples_to_show` samples to the report. `side_names` head the documents of a pair."""
    report.summary.append(f"The tokens between {OPENING_MARK} and {CLOSING_MARK} are labels.")
    for index in range(min(report.samples_to_show, len(samples))):
        origin = samples.origin(index)
        values = samples[index]
        report.summary.append(f"Sample {index + 1}, from {origin}:")

        decoded = [_decode_with_marks(document, tokenizer) for document in _split_documents(values)]
        texts = [mask_access_tokens(text) for text in decoded]
        for name, text in zip(itertools.cycle(side_names), texts):
            # `repr` makes line ends visible, and escapes terminal control characters.
            report.summary.append(f"  {name}: {text!r}" if name else f"  {text!r}")

        record: SampleRecord = {"origin": origin, "tokens": None, "text": "\n".join(texts), "labels": None}
        if texts == decoded:
            record["tokens"] = values["tokens"].tolist()
            record["labels"] = values["labels"].tolist()
        else:
            # The ids would reveal the masked secret.
            report.add(
                "warning",
                f"sample {index + 1}, from {origin}, has an access token, which is hidden here but is trained on. "
                "Remove it from the data",
            )
        record["document_lengths"] = values["document_lengths"].tolist()
        report.samples.append(record)


def _split_documents(values: Values) -> list[_Document]:
    boundaries = np.cumsum(values["document_lengths"])[:-1]
    all_tokens = np.split(values["tokens"], boundaries)
    all_labels = np.split(values["labels"], boundaries)
    documents = []
    for tokens, labels in zip(all_tokens, all_labels, strict=True):
        # A stored document always ends with a label.
        documents.append(_Document([*tokens.tolist(), int(labels[-1])], [False, *(labels != NO_LABEL).tolist()]))
    return documents


def _decode_with_marks(document: _Document, tokenizer: StockTokenizer) -> str:
    """Return the document's text, with each run of labels between the marks."""
    text = ""
    end = 0
    decoded_length = 0
    for is_label, run in itertools.groupby(document.is_label):
        end += len(list(run))
        # Decoding a run by itself would lose its first space with some tokenizers.
        decoded = tokenizer.decode(document.tokens[:end], clean_up_tokenization_spaces=False)
        piece = decoded[decoded_length:]
        decoded_length = len(decoded)
        text += f"{OPENING_MARK}{piece}{CLOSING_MARK}" if is_label else piece
    return text
