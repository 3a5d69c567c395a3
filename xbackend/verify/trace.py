"""The schema of a trace, and its JSON file. A trace records what a few updates of `xb verify` computed.

It is small enough to copy to another machine, because gradients and weights are stored as sketches: linear projections
to a few hundred numbers, which approximately preserve distances. The "stock model" is the unmodified library model that
serves as the reference.
"""

import base64
import os
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, PlainSerializer, PlainValidator, ValidationError

from xbackend.errors import InputError
from xbackend.files.atomic import atomic_write
from xbackend.job.hub import read_json

#: Format 1 has no `Subject.fingerprints`, and spells the model's rotary settings as its job did.
FORMAT_VERSION = 2
#: Vectors are stored as little-endian float32, in base64.
_STORED_DTYPE = "<f4"
#: How much of a file is searched for the key that marks a trace.
_SEARCHED_BYTES = 1 << 24

JsonObject = dict[str, Any]


def _decode_vector(value: object) -> NDArray[np.float64]:
    """Return the vector that a file's base64 text stands for. A vector that was just computed passes unchanged."""
    if isinstance(value, np.ndarray):
        return value
    if not isinstance(value, str):
        raise ValueError("must be base64 text")

    stored = base64.b64decode(value, validate=True)
    return np.frombuffer(stored, _STORED_DTYPE).astype(np.float64)


def _encode_vector(vector: NDArray[np.float64]) -> str:
    stored = vector.astype(_STORED_DTYPE).tobytes()
    return base64.b64encode(stored).decode()


Vector = Annotated[NDArray[np.float64], PlainValidator(_decode_vector), PlainSerializer(_encode_vector)]


class Layer(BaseModel):
    """What one unit of the model (its input layers, a block, or its output layers) computed in the first update."""

    #: The upstream names of the unit's modules.
    modules: Annotated[list[str], Field(min_length=1)]
    #: The mean square of each channel of a block's output. The units that are not blocks have None.
    activations: Vector | None = None
    #: The sketch of each trained parameter's gradient.
    gradients: dict[str, Vector]

    @property
    def name(self) -> str:
        """The layer's name in reports, and its key in `Rounding.activations`."""
        return " + ".join(self.modules)


class Fingerprints(BaseModel):
    """Digests of every byte of the data, of the pretrained weights, and of an adapter that the training begins with."""

    data: str
    weights: str | None = None
    adapter: str | None = None


class Subject(BaseModel):
    """The settings and inputs that define a training. Two traces can be compared only if their subjects are equal."""

    steps: int
    layers: int
    global_batch_size: int
    seq_len: int
    seed: int
    #: The keys of the model's config, and the job's other settings, that change what the model computes.
    model: JsonObject
    lora: JsonObject | None
    optimizer: JsonObject
    #: A digest of a part of each pretrained tensor, or None for random weights.
    weights: str | None
    #: A digest of the samples that were trained on.
    data: str
    #: A trace of format 1 has None.
    fingerprints: Fingerprints | None = None


class Rounding(BaseModel):
    """How far half precision alone takes the stock model from its own run in fp32."""

    # pydantic would write NaN and infinity as null, and a nested model does not inherit this setting from `Trace`.
    model_config = ConfigDict(ser_json_inf_nan="strings")

    #: The largest relative errors of an update's loss and gradient norm.
    loss: float = 0.0
    grad_norm: float = 0.0
    #: The relative errors of the weights' movement, and of all the first update's gradients together.
    movement: float = 0.0
    whole_gradient: float = 0.0
    #: The absolute error of each parameter's gradient.
    gradients: dict[str, float] = {}
    #: The relative error of each block's activations.
    activations: dict[str, float] = {}


class Trace(BaseModel):
    """The record of a few updates. Tensors appear in it only as sketches: short vectors that preserve distances."""

    model_config = ConfigDict(ser_json_inf_nan="strings")

    trace_version: int = FORMAT_VERSION
    #: The engine, layout and device, in words.
    made_on: str
    #: fp32, tf32, bf16 or fp16.
    arithmetic: str
    subject: Subject
    #: The loss and the gradient norm of each update.
    losses: Annotated[list[float], Field(min_length=1)]
    grad_norms: Annotated[list[float], Field(min_length=1)]
    layers: Annotated[list[Layer], Field(min_length=1)]
    #: The sketch of how all the weights together moved over the updates.
    movement: Vector
    #: Whether the run failed its own check when it was recorded.
    departed: bool = False
    #: The stock model's rounding errors in this trace's arithmetic, if they were measured.
    rounding: Rounding | None = None

    def gradients_by_name(self) -> dict[str, Vector]:
        """Return the gradient sketches of all the layers, by the parameter's name."""
        gradients = {}
        for layer in self.layers:
            gradients.update(layer.gradients)
        return gradients


def is_trace(path: Path) -> bool:
    """Return whether `path` is a file that looks like a trace, as opposed to a run's folder or its metrics."""
    try:
        with path.open("rb") as file:
            return b'"trace_version"' in file.read(_SEARCHED_BYTES)
    except OSError:
        return False


def read_trace(path: Path) -> Trace:
    """Read a trace of the current format or an earlier one. Any other file raises an InputError."""
    content = read_json(path)
    version = content.get("trace_version")
    if version is None:
        raise InputError(f"{path} is not a trace. `xb verify --record FILE` writes one.")
    if type(version) is not int or version < 1:
        raise InputError(f"the trace {path} is damaged at trace_version: {version!r} is no format. Copy it again.")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has trace format {version}, but this xbackend reads up to {FORMAT_VERSION}. Upgrade it."
        )

    try:
        return Trace.model_validate(content)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(str(part) for part in problem["loc"])
        raise InputError(f"the trace {path} is damaged at {key}: {problem['msg']}. Copy it again.") from None


def require_writable(path: Path) -> None:
    """Raise an InputError unless `path` can be created, so that no run is wasted on a trace that cannot be saved."""
    if path.exists():
        raise InputError(f"{path} exists already. Record to a new file.")
    if not os.access(path.absolute().parent, os.W_OK):
        raise InputError(f"cannot write {path}: its folder is missing or read-only.")


def write_trace(path: Path, trace: Trace) -> None:
    """Write the trace as JSON. A failure to write raises an InputError, and leaves no partial file."""
    try:
        with atomic_write(path) as temporary:
            temporary.write_text(trace.model_dump_json(indent=1), encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}.") from None
