"""The task's data: JSON lines with a `question` and an `answer`, whose bytes are their tokens."""

import hashlib
import json
from dataclasses import dataclass

import numpy as np

from xbackend import InputError
from xbackend.data.reader import DataReader
from xbackend.data.samples import Epochs, Splits, Values, digest_first_samples
from xbackend.job.file import JobFile
from xbackend.job.model import ResolvedModel
from xbackend.job.rehearsal import GENERATED_DATA
from xbackend.job.schema import Job


@dataclass(frozen=True)
class Row:
    question: bytes
    answer: bytes


@dataclass(frozen=True)
class Answers:
    """All the rows. This is both the dataset and the prepared data that is sent to the workers."""

    rows: list[Row]
    seq_len: int

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Values:
        """`tokens` and `labels` are (seq_len,). `answer` is the range of the labels that are the answer."""
        row = self.rows[index]
        text = row.question + row.answer
        padded = np.array(list(text.ljust(self.seq_len + 1, b"\0")), np.int64)
        answer = np.array([len(row.question) - 1, len(text) - 1])
        return {"tokens": padded[:-1], "labels": padded[1:], "answer": answer}

    def origin(self, index: int) -> str:
        return f"row {index + 1}"

    def splits(self, job: Job) -> Splits:
        return Splits(train=Epochs(self, job.train.seed))

    def digest(self, job: Job, count: int) -> str:
        return digest_first_samples(self.splits(job).train, count)

    def fingerprint(self, job: Job) -> str:
        return hashlib.sha256(repr(self.rows).encode()).hexdigest()

    def aligned(self, job: Job, position: int) -> int:
        return position


class AnswersReader(DataReader):
    def prepare(self, file: JobFile, model: ResolvedModel) -> Answers:
        rows = []
        for entry in file.job.data.path:
            if entry.path == GENERATED_DATA:
                rows += [Row(b"%d*2=" % number, b"%d" % (number * 2)) for number in range(100)]
                continue
            for line in file.path(entry.path).read_bytes().splitlines():
                record = json.loads(line)
                rows.append(Row(record["question"].encode(), record["answer"].encode()))

        longest = max(len(row.question + row.answer) for row in rows)
        if longest > file.job.data.seq_len + 1:
            raise InputError(f"the longest row has {longest} bytes. Raise data.seq_len.")
        return Answers(rows, file.job.data.seq_len)
