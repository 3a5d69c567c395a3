"""The schema and the JSON file of a trace, which records what a few updates of `xb verify` computed.

A trace is small enough to copy to another machine, because gradients and weights are stored as count sketches: linear
projections to a few hundred numbers, which approximately preserve distances.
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

#: Format 1 has no `TrainingIdentity.fingerprints`, and stores the model's RoPE settings under the job's own keys.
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


def _stored_as(key: str) -> object:
    """Return the annotation for a field that has the name `key` in the JSON file."""
    return Field(validation_alias=key, serialization_alias=key)


class _Record(BaseModel):
    """A part of a trace. Its constructor takes the field names, and its JSON uses the keys given by `_stored_as`."""

    model_config = ConfigDict(populate_by_name=True)


class LayerTrace(_Record):
    """What the input layers, one transformer block or the output layers computed in the first update."""

    #: The names that these modules have in the transformers or diffusers model.
    modules: Annotated[list[str], Field(min_length=1)]
    #: The mean square of each channel of a block's output. None for the input and output layers.
    activation_mean_squares: Annotated[Vector | None, _stored_as("activations")] = None
    #: The sketch of each trained parameter's gradient, by the parameter's name.
    gradient_sketches: Annotated[dict[str, Vector], _stored_as("gradients")]

    @property
    def name(self) -> str:
        """The layer's name in reports, and its key in `RoundingErrors.activations`."""
        return " + ".join(self.modules)


class Fingerprints(_Record):
    """Digests of every byte of the data, of the pretrained weights, and of an adapter that the training begins with."""

    data: str
    weights: str | None = None
    adapter: str | None = None


class TrainingIdentity(_Record):
    """The settings and inputs that define a training. Two traces can be compared only if these are equal."""

    steps: int
    layers: int
    global_batch_size: int
    #: 0 for a task without a fixed sequence length, such as diffusion.
    seq_len: int
    seed: int
    #: The keys of the model's config, and the job's other settings, that change what the model computes.
    model: JsonObject
    lora: JsonObject | None
    optimizer: JsonObject
    #: A digest of a part of each pretrained tensor, or None for random weights.
    weights_digest: Annotated[str | None, _stored_as("weights")]
    #: A digest of the samples that were trained on.
    samples_digest: Annotated[str, _stored_as("data")]
    #: None in a trace of format 1.
    fingerprints: Fingerprints | None = None


class RoundingErrors(_Record):
    """How far the unmodified library model is from its own fp32 run when it trains in half precision."""

    # pydantic would write NaN and infinity as null, and a nested model does not inherit this setting from `Trace`.
    model_config = ConfigDict(ser_json_inf_nan="strings")

    #: The largest relative errors of an update's loss and gradient norm.
    loss: float = 0.0
    grad_norm: float = 0.0
    #: The relative error of the change in the weights over all updates.
    weight_change: Annotated[float, _stored_as("movement")] = 0.0
    #: The relative error of all the first update's gradients, taken as one vector.
    total_gradient: Annotated[float, _stored_as("whole_gradient")] = 0.0
    #: The absolute error of each parameter's gradient.
    gradients: dict[str, float] = {}
    #: The relative error of each block's activations.
    activations: dict[str, float] = {}


class Trace(_Record):
    """The losses, gradients and weight changes of a few updates."""

    model_config = ConfigDict(ser_json_inf_nan="strings")

    trace_version: int = FORMAT_VERSION
    #: A description of the engine, the layout and the device, for the report.
    produced_by: Annotated[str, _stored_as("made_on")]
    #: fp32, tf32, bf16 or fp16.
    number_format: Annotated[str, _stored_as("arithmetic")]
    identity: Annotated[TrainingIdentity, _stored_as("subject")]
    #: The loss and the gradient norm of each update.
    losses: Annotated[list[float], Field(min_length=1)]
    grad_norms: Annotated[list[float], Field(min_length=1)]
    layers: Annotated[list[LayerTrace], Field(min_length=1)]
    #: The sketch of all trained weights after the last update, minus their sketch before the first.
    weight_change: Annotated[Vector, _stored_as("movement")]
    #: Whether the run that recorded this trace failed the comparison with its own reference.
    failed_verification: Annotated[bool, _stored_as("departed")] = False
    #: The library model's rounding errors in this trace's number format, or None if they were not measured.
    rounding_errors: Annotated[RoundingErrors | None, _stored_as("rounding")] = None

    def gradients_by_name(self) -> dict[str, Vector]:
        """Return the gradient sketches of all the layers, by the parameter's name."""
        gradients = {}
        for layer in self.layers:
            gradients.update(layer.gradient_sketches)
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
        raise InputError(f"the trace {path} is damaged: trace_version must be a positive integer, not {version!r}.")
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
            temporary.write_text(trace.model_dump_json(indent=1, by_alias=True), encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}.") from None
