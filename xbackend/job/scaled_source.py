"""Recognizes a transformers model that is published in block-wise float8 or in MXFP4, without importing torch.

DeepSeek-V3 has a `NAME.weight_scale_inv` beside each float8 `NAME.weight`. gpt-oss has `NAME_blocks` and `NAME_scales`
in place of each stack of experts `NAME`. Such a source is dequantized as it is read.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from xbackend.errors import InputError
from xbackend.job.derivations import BlockFp8, Mxfp4
from xbackend.spec.family import Config

if TYPE_CHECKING:
    from xbackend.job.stored import StoredTensor

QUANTIZATION_KEY = "quantization_config"
_FP8_SCALES_SUFFIX = "_scale_inv"
#: transformers' block, for a config that states none.
_DEFAULT_FP8_BLOCK = [128, 128]
#: A block of MXFP4 is 32 values in 16 bytes.
_MXFP4_BLOCK_VALUES = 32
_MXFP4_BLOCK_BYTES = 16
_ADVICE = "Load the model with transformers, with dequantize=True in its quantization config, and call save_pretrained."
_NOT_BLOCK_WISE = "Scales for each tensor or channel cannot be read. Name the original model, in bf16, fp16 or fp32."


def is_scaled_config(config: Config) -> bool:
    """Return whether a stored config says that the model is in block-wise float8 or in MXFP4."""
    settings = config.get(QUANTIZATION_KEY)
    if not isinstance(settings, dict):
        return False
    return settings.get("quant_method") == "mxfp4" or _find_fp8_block(settings) is not None


def _find_fp8_block(settings: Config) -> tuple[int, int] | None:
    """Return the rows and columns that share one scale, or None unless the settings are those of block-wise float8."""
    block = settings.get("weight_block_size", _DEFAULT_FP8_BLOCK)
    if settings.get("quant_method") != "fp8" or not isinstance(block, list) or len(block) != 2:
        return None
    if not all(isinstance(size, int) and size > 0 for size in block):
        return None
    return (block[0], block[1])


def join_scaled_tensors(tensors: Mapping[str, "StoredTensor"], path: Path, config: Config) -> dict[str, "StoredTensor"]:
    """Return the tensors of the source at `path`, with each quantized weight and its scales as one fp32 tensor."""
    block_shape = _find_fp8_block(config[QUANTIZATION_KEY])
    if block_shape is None:
        return _join_mxfp4(tensors, path)
    return _join_fp8(tensors, path, block_shape)


def _join_fp8(
    tensors: Mapping[str, "StoredTensor"], path: Path, block_shape: tuple[int, int]
) -> dict[str, "StoredTensor"]:
    has_block_scales = any(name.endswith(_FP8_SCALES_SUFFIX) for name in tensors)
    joined = dict(tensors)
    for name, codes in tensors.items():
        if not codes.dtype.startswith("F8_") or name.endswith(_FP8_SCALES_SUFFIX):
            continue
        if not has_block_scales:
            raise InputError(
                f"{path} is in float8, but not block-wise: it has no weight{_FP8_SCALES_SUFFIX}. {_NOT_BLOCK_WISE}"
            )
        scales = _take_scales(joined, name + _FP8_SCALES_SUFFIX, path)
        block_counts = [math.ceil(size / block) for size, block in zip(codes.shape[-2:], block_shape, strict=False)]
        has_float_scales = scales.dtype.startswith(("F", "BF"))
        if math.prod(scales.shape) == 1 < math.prod(block_counts):
            raise InputError(f"{path} is in float8, but not block-wise: {name} has a single scale. {_NOT_BLOCK_WISE}")
        if len(codes.shape) < 2 or scales.shape != (*codes.shape[:-2], *block_counts) or not has_float_scales:
            raise InputError(
                f"{scales.file}: {scales.key} is not one float for each block of {block_shape} in {name}. {_ADVICE}"
            )
        joined[name] = replace(codes, dtype="F32", derivation=BlockFp8((codes, scales), block_shape))
    return joined


def _join_mxfp4(tensors: Mapping[str, "StoredTensor"], path: Path) -> dict[str, "StoredTensor"]:
    joined = dict(tensors)
    for codes_name, codes in tensors.items():
        if not codes_name.endswith("_blocks"):
            continue
        name = codes_name.removesuffix("_blocks")
        scales = _take_scales(joined, f"{name}_scales", path)
        is_bytes = codes.dtype == scales.dtype == "U8"
        if not is_bytes or len(scales.shape) != 3 or codes.shape != (*scales.shape, _MXFP4_BLOCK_BYTES):
            raise InputError(f"{codes.file}: {codes.key} and {scales.key} are not experts in MXFP4. {_ADVICE}")

        experts, outputs, input_blocks = scales.shape
        shape = (experts, input_blocks * _MXFP4_BLOCK_VALUES, outputs)
        del joined[codes_name]
        joined[name] = replace(codes, dtype="F32", shape=shape, derivation=Mxfp4((codes, scales)))
    return joined


def _take_scales(tensors: dict[str, "StoredTensor"], name: str, path: Path) -> "StoredTensor":
    """Remove the tensor `name` from `tensors`, and return it. Raises InputError if there is none."""
    if name not in tensors:
        raise InputError(f"{path} is quantized, but has no {name}. Download or copy it again.")
    return tensors.pop(name)
