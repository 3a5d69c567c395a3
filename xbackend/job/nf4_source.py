"""Recognizes a transformers model that bitsandbytes has already quantized to NF4, without importing torch.

Such a folder has a `quantization_config` in its config. Each quantized `NAME.weight` holds the 4-bit codes, and tensors
such as `NAME.weight.absmax` hold its scales and its real shape.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from xbackend.errors import InputError
from xbackend.job.derivations import Nf4
from xbackend.job.layout_problems import NF4_BLOCK_ELEMENTS
from xbackend.job.scaled_source import QUANTIZATION_KEY, is_scaled_config
from xbackend.job.schema import Job
from xbackend.spec.family import Config

if TYPE_CHECKING:
    from xbackend.job.stored import StoredTensor

#: The tensor that holds a weight's settings, as JSON.
_SETTINGS = "quant_state.bitsandbytes__nf4"
_QUANTIZATION_STATE = re.compile(rf"(?P<weight>.+)\.((nested_)?(absmax|quant_map)|{re.escape(_SETTINGS)})")
#: The names of a block's tensors contain the block's number.
_BLOCK_NUMBER = re.compile(r"\.\d+\.")

QUANTIZED_SOURCE_ADVICE = 'Name the original model. To train a LoRA on it in 4 bits, set memory.frozen_dtype = "nf4".'


def is_nf4_config(config: Config) -> bool:
    """Return whether a stored config says that bitsandbytes has quantized the model to NF4."""
    settings = config.get(QUANTIZATION_KEY)
    if not isinstance(settings, dict):
        return False
    return bool(settings.get("load_in_4bit")) and settings.get("bnb_4bit_quant_type") == "nf4"


def drop_quantization_settings(config: Config) -> Config:
    """Return the config of the unquantized model. Raises InputError for a quantization that cannot be read."""
    if not config.get(QUANTIZATION_KEY):
        return config
    if not is_nf4_config(config) and not is_scaled_config(config):
        raise InputError(
            "model.source is quantized, and only bitsandbytes' NF4, block-wise float8 and MXFP4 can be trained on. "
            f"{QUANTIZED_SOURCE_ADVICE}"
        )
    return {key: value for key, value in config.items() if key != QUANTIZATION_KEY}


def require_qlora(job: Job) -> None:
    """Raise InputError unless a job whose source is in NF4 keeps it so."""
    if job.memory.frozen_dtype != "nf4":
        raise InputError(
            'model.source is quantized to NF4. To train a LoRA on it, set memory.frozen_dtype = "nf4" beside [lora]. '
            "Otherwise name the original model."
        )


def join_nf4_tensors(
    tensors: Mapping[str, "StoredTensor"], path: Path, read_bytes: Callable[["StoredTensor"], bytes]
) -> dict[str, "StoredTensor"]:
    """Return the tensors of the source at `path`, with each NF4 weight and its state as one fp32 matrix."""
    states: dict[str, list[StoredTensor]] = defaultdict(list)
    joined = {}
    for name, tensor in sorted(tensors.items()):
        match = _QUANTIZATION_STATE.fullmatch(name)
        if match:
            states[match["weight"]].append(tensor)
        else:
            joined[name] = tensor

    for name, state in states.items():
        for needed in (name, f"{name}.absmax", f"{name}.quant_map", f"{name}.{_SETTINGS}"):
            if needed not in tensors:
                raise InputError(f"{path} is quantized to NF4, but has no {needed}. Download or copy it again.")
        shape = _read_shape(tensors[f"{name}.{_SETTINGS}"], read_bytes)
        codes = tensors[name]
        joined[name] = replace(codes, dtype="F32", shape=shape, derivation=Nf4((codes, *state)))

    for name, tensor in joined.items():
        is_block_matrix = len(tensor.shape) == 2 and _BLOCK_NUMBER.search(name)
        if is_block_matrix and not tensor.derivation:
            raise InputError(
                f"{path} leaves {name} unquantized, but a job keeps every matrix of a block in NF4. "
                f"{QUANTIZED_SOURCE_ADVICE}"
            )
    return joined


def _read_shape(settings_tensor: "StoredTensor", read_bytes: Callable[["StoredTensor"], bytes]) -> tuple[int, ...]:
    """Return the shape of a weight from its settings. Raises InputError if its blocks are not those of a job."""
    try:
        settings = json.loads(read_bytes(settings_tensor))
        shape = tuple(int(size) for size in settings["shape"])
        block_elements = int(settings["blocksize"])
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(
            f"{settings_tensor.file}: {settings_tensor.key} is damaged. Download or copy it again."
        ) from None

    if block_elements != NF4_BLOCK_ELEMENTS:
        raise InputError(
            f"{settings_tensor.file} is quantized in blocks of {block_elements} elements, and not of "
            f"{NF4_BLOCK_ELEMENTS}. {QUANTIZED_SOURCE_ADVICE}"
        )
    return shape
