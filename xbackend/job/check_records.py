"""The records about a job's data that `xb check --json` prints. Their field names are the keys in that output."""

from typing import NotRequired, TypedDict


class BucketRecord(TypedDict):
    """The image or video samples that share one size and frame count."""

    size: str
    frames: int
    latent_frames: int
    #: The number of tokens in one sample.
    tokens: int
    #: The number of training samples.
    samples: int
    #: The number of training samples that an epoch leaves out, because they do not fill a batch.
    dropped: int
    #: The number of validation and test samples.
    held_out: int
    #: The updates and the repeated samples per epoch. Both are absent if the global batch size is unknown.
    updates: NotRequired[float]
    repeated: NotRequired[int]


class MediaRecord(TypedDict):
    """What becomes of one image or video file."""

    file: str
    #: "training", "validation", "test", "skipped" or "left out".
    use: str
    #: Only a file that is used has captions, buckets and a number of samples.
    captions: NotRequired[list[str]]
    buckets: NotRequired[list[str]]
    samples: NotRequired[int]
    #: Only a file that is not used has a reason.
    reason: NotRequired[str | None]


class CorpusRecord(TypedDict):
    """The text files under one path of the job."""

    #: The job key that names the path, such as "data.path".
    key: str
    path: str
    #: For each file that is read: its "file", its "split", and the fields of `data.tokenizing.FileCounts`.
    read: list[dict[str, object]]
    #: For each other file: its "file" and the "reason".
    left_out: list[dict[str, str]]


class SampleRecord(TypedDict):
    """One text sample, as the model will see it."""

    #: Where in the data the sample comes from, in words.
    origin: str
    #: None if the ids would reveal an access token.
    tokens: list[int] | None
    #: None if the job has no tokenizer.
    text: str | None
    #: Only chat and preference samples have these. `labels[i]` is the token after `tokens[i]`, or -100 if that is not
    #: learned. It is None whenever `tokens` is.
    labels: NotRequired[list[int] | None]
    document_lengths: NotRequired[list[int]]
