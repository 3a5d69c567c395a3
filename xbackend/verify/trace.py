"""A trace: what a few updates computed, small enough to carry to another machine."""

import base64
import os
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, PlainSerializer, PlainValidator, ValidationError

from xbackend.errors import InputError
from xbackend.job.hub import read_json

#: Format 1 has no `Subject.fingerprints`, and spells the rotary settings as its job did.
FORMAT_VERSION = 2


def _decode(value: Any) -> NDArray[Any]:
    if isinstance(value, np.ndarray):
        return value
    if not isinstance(value, str):
        raise ValueError("must be base64 text")
    return np.frombuffer(base64.b64decode(value, validate=True), "<f4").astype(np.float64)


Vector = Annotated[
    NDArray[Any],
    PlainValidator(_decode),
    PlainSerializer(lambda vector: base64.b64encode(vector.astype("<f4").tobytes()).decode()),
]


class Layer(BaseModel):
    """A unit of the model, in the first update."""

    #: The upstream names of its modules.
    modules: Annotated[list[str], Field(min_length=1)]
    #: For a block: the mean square of each channel of its output.
    activations: Vector | None = None
    #: The sketch of each trained parameter's gradient.
    gradients: dict[str, Vector]


class Fingerprints(BaseModel):
    """Digests of every byte of the data, of the pretrained weights, and of an adapter that the training begins with."""

    data: str
    weights: str | None = None
    adapter: str | None = None


class Subject(BaseModel):
    """What was trained. Two traces can be compared only where this is equal."""

    steps: int
    layers: int
    global_batch_size: int
    seq_len: int
    seed: int
    model: dict[str, Any]
    lora: dict[str, Any] | None
    optimizer: dict[str, Any]
    #: Digests of parts of the pretrained weights, and of the samples that were trained on.
    weights: str | None
    data: str
    #: None in format 1.
    fingerprints: Fingerprints | None = None


class Rounding(BaseModel):
    """How far half precision alone takes the stock model from its own fp32 run. All but `gradients` are relative."""

    loss: float = 0.0
    grad_norm: float = 0.0
    movement: float = 0.0
    whole_gradient: float = 0.0
    #: By parameter, and by block.
    gradients: dict[str, float] = {}
    activations: dict[str, float] = {}


class Trace(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="strings")

    trace_version: int = FORMAT_VERSION
    #: The engine, layout and device, in words.
    made_on: str
    #: fp32, tf32, bf16 or fp16.
    arithmetic: str
    subject: Subject
    losses: Annotated[list[float], Field(min_length=1)]
    grad_norms: Annotated[list[float], Field(min_length=1)]
    layers: Annotated[list[Layer], Field(min_length=1)]
    #: The sketch of how all the weights together moved over the updates.
    movement: Vector
    #: It failed its own check when it was recorded.
    departed: bool = False
    rounding: Rounding | None = None


def is_trace(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return b'"trace_version"' in file.read(1 << 24)
    except OSError:
        return False


def read_trace(path: Path) -> Trace:
    content = read_json(path)
    version = content.get("trace_version")
    if version is None:
        raise InputError(f"{path} is not a trace. `xb verify --record FILE` writes one.")
    if version not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{path} has trace format {version}, but this xbackend reads up to {FORMAT_VERSION}. Upgrade it."
        )
    try:
        return Trace.model_validate(content)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"]))
        raise InputError(f"the trace {path} is damaged at {place}: {problem['msg']}. Copy it again.") from None


def require_writable(path: Path) -> None:
    if path.exists():
        raise InputError(f"{path} exists already. Record to a new file.")
    if not os.access(path.absolute().parent, os.W_OK):
        raise InputError(f"cannot write {path}: its folder is missing or read-only.")


def write_trace(path: Path, trace: Trace) -> None:
    try:
        path.write_text(trace.model_dump_json(indent=1), encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}.") from None
