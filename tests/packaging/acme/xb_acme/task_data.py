"""The task's data: JSON lines with a `question` and an `answer`."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from xbackend import InputError
from xbackend.data.reader import DataReader
from xbackend.data.samples import Epochs, PreparedData, Splits, Values
from xbackend.data.tokenizer import load_job_tokenizer
from xbackend.job.file import JobFile
from xbackend.job.model import ResolvedModel
from xbackend.job.rehearsal import GENERATED_DATA
from xbackend.job.schema import Job


@dataclass(frozen=True)
class Row:
    question: list[int]
    answer: list[int]


@dataclass(frozen=True)
class Answers(PreparedData):
    """All the rows. This is both the data set and the prepared data that is sent to the workers."""

    rows: list[Row]
    seq_len: int

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Values:
        """Return `tokens`, the `labels` that follow them, and each label's weight. All are (seq_len,)."""
        row = self.rows[index]
        end = len(row.question) + len(row.answer)
        padded = np.zeros(self.seq_len + 1, np.int64)
        padded[:end] = row.question + row.answer
        weights = np.zeros(self.seq_len + 1, np.float32)
        weights[len(row.question) : end] = 1
        return {"tokens": padded[:-1], "labels": padded[1:], "weights": weights[1:]}

    def origin(self, index: int) -> str:
        return f"row {index + 1}"

    def splits(self, job: Job) -> Splits:
        seed = job.train.seed if job.data.shuffle else None
        return Splits(train=Epochs(self, seed))

    def fingerprint(self, job: Job) -> str:
        return hashlib.sha256(repr(self.rows).encode()).hexdigest()


class AnswersReader(DataReader):
    def prepare(self, file: JobFile, model: ResolvedModel) -> Answers:
        texts = []
        for entry in file.job.data.path:
            if entry.path == GENERATED_DATA:
                texts += [(f"{number}*2=", str(number * 2)) for number in range(100)]
            else:
                texts += _read_texts(file.path(entry.path))

        tokenizer = load_job_tokenizer(file, model)
        rows = []
        for question_and_answer in texts:
            question, answer = tokenizer.encode(question_and_answer)
            rows.append(Row(question.tolist(), answer.tolist()))

        longest = max(len(row.question + row.answer) for row in rows)
        if longest > file.job.data.seq_len + 1:
            raise InputError(f"the longest row has {longest} tokens. Raise data.seq_len.")
        return Answers(rows, file.job.data.seq_len)


def _read_texts(path: Path) -> Iterator[tuple[str, str]]:
    """Yield each row's question and answer."""
    for number, line in enumerate(path.read_bytes().splitlines(), start=1):
        try:
            record = json.loads(line)
            yield record["question"], record["answer"]
        except (ValueError, KeyError):
            raise InputError(f"{path}:{number}: a row must be JSON with a question and an answer.") from None
