"""Loads the starting model of `xb verify`'s reference with transformers, diffusers and PEFT themselves.

"Stock" means these libraries' own, unmodified code. Wherever a stock loader exists, this module avoids xbackend's code
for reading weights, so that weights which the job misreads make `xb verify` fail.
"""

import contextlib
import inspect
import json
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers
from peft.tuners.lora import LoraLayer
from safetensors import SafetensorError, safe_open
from torch import nn

from xbackend.errors import InputError
from xbackend.family import Family, StockModel, named_tensors
from xbackend.job.model import ResolvedModel
from xbackend.job.scaled_source import QUANTIZATION_KEY, is_scaled_config
from xbackend.libraries.quiet import quiet_transformers
from xbackend.libraries.transformers_conversion_compat import get_attention_implementation
from xbackend.messages import note
from xbackend.modeling.freezing import PartlyFrozenFamily
from xbackend.modeling.loading import fill_initial_weights
from xbackend.modeling.lora import LoraFamily, is_lora_matrix
from xbackend.modeling.selection import set_trained
from xbackend.pieces import Piece
from xbackend.runplan import Setup
from xbackend.verify.stock_adapter import DiffusersModel, quiet_diffusers, try_to_load_adapter

#: The prefixes that a single file of weights may put before diffusers' names.
_FILE_PREFIXES = ("", "model.diffusion_model.", "diffusion_model.", "dit.")
_DIFFUSERS_FILE = "diffusion_pytorch_model.safetensors"
_MAX_ERROR_CHARACTERS = 300


def load_stock_model(setup: Setup, family: Family) -> nn.Module:
    """Return the stock model in fp32, with the job's starting weights, and with its LoRA if it has one."""
    with _reraise_as_input_error(), quiet_transformers(), warnings.catch_warnings():
        # PEFT would warn about the layers that were cut.
        warnings.filterwarnings("ignore", module="peft")

        model = _load_base_model(setup, family.base)
        adapter = setup.model.lora.adapter if setup.model.lora else None
        # PEFT keeps the matrices of stacked experts in other shapes, so their gradients could not be compared.
        has_stacks = isinstance(family, LoraFamily) and bool(family.stacks)
        has_adapter = adapter is not None and not has_stacks and try_to_load_adapter(model, adapter)
        if setup.weights is not None and isinstance(model, transformers.PreTrainedModel):
            _add_token_rows(model, setup.model)

    if isinstance(family, PartlyFrozenFamily):
        return family.freeze(model)
    if not isinstance(family, LoraFamily):
        return model
    if has_adapter:
        set_trained(model, family.trained_parameters, is_trained=True)
        return model

    if adapter:
        note(f"no stock loader reads {adapter} as it is trained, so the reference reads it as the job does")
    family.adapt(model)
    _fill_with_xbackend_loader(model, setup, family, adapters=True)
    return model


@torch.no_grad()
def _add_token_rows(model: StockModel, resolved: ResolvedModel) -> None:
    """Give the job's added tokens their rows, with transformers' own resizing. Each is the mean of the old tokens'."""
    if resolved.added_tokens is None:
        return
    if resolved.lora and resolved.lora.saved.unties_head:
        # Resizing would tie again what PEFT has just parted.
        model.config.tie_word_embeddings = False
    model.resize_token_embeddings(resolved.sizes.vocabulary, mean_resizing=False)

    new_ids = resolved.added_tokens.new_ids
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer.weight[new_ids.start : new_ids.stop] = layer.weight[: new_ids.start].double().mean(dim=0)


@contextlib.contextmanager
def _reraise_as_input_error() -> Iterator[None]:
    """Turn a stock loader's exception into an InputError, with the start of its message on one line."""
    try:
        yield
    except (OSError, ValueError, TypeError, RuntimeError, SafetensorError) as error:
        cause = " ".join(str(error).split())[:_MAX_ERROR_CHARACTERS]
        raise InputError(f"the stock library cannot load the job's model, so it has no reference: {cause}") from None


def _load_base_model(setup: Setup, family: Family) -> nn.Module:
    """Return the model without the job's LoRA. Weights that are random, or that no library reads, come from the job."""
    if setup.weights is not None:
        with torch.device("meta"):
            plain_model = family.build_plain()
        stock_class = type(plain_model)

        if isinstance(plain_model, transformers.PreTrainedModel):
            return _load_with_transformers(setup.model, setup.weights, get_attention_implementation(plain_model))
        if setup.model.family.components:
            model = _load_with_diffusers(stock_class, setup.weights, resolved=setup.model, family=family)
            if model is not None:
                return model
        note(f"no stock loader reads {setup.weights}, so the reference reads it as the job does")

    model = family.build_plain()
    _fill_with_xbackend_loader(model, setup, family, adapters=False)
    return model


def _fill_with_xbackend_loader(model: nn.Module, setup: Setup, family: Family, *, adapters: bool) -> None:
    """Fill the model's LoRA matrices, or else all its other tensors, with the job's own code for starting weights."""
    pieces = []
    for name, tensor in named_tensors(model, family).items():
        if is_lora_matrix(name) == adapters:
            pieces.append(Piece.unsharded(name, tensor))
    fill_initial_weights(pieces, setup, family, report=False)


def _load_with_transformers(resolved: ResolvedModel, folder: Path, attention: str) -> nn.Module:
    """Load a language model with `from_pretrained`, as a plain model whose weights are all trainable."""
    config = _load_config_with_changes(resolved, folder)
    model: StockModel = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        config=config,
        dtype=torch.float32,
        attn_implementation=attention,
        experts_implementation="eager",
        trust_remote_code=False,
    )
    if resolved.is_source_nf4:
        for weight in model.parameters():
            # bitsandbytes would round the values to the type of the model that it quantized.
            if hasattr(weight, "quant_state"):
                weight.quant_state.dtype = torch.float32
        model = model.dequantize(torch.float32)

    # transformers applies an adapter that lies in the folder. That adapter is merged into the weights, unless the job
    # continues to train an adapter, which then takes its place.
    continues_an_adapter = resolved.lora is not None and resolved.lora.adapter is not None
    # Innermost first, since PEFT wraps a module of experts once for each of its stacks.
    for name, layer in reversed(list(model.named_modules())):
        if not isinstance(layer, LoraLayer):
            continue
        if not continues_an_adapter:
            layer.merge()
        model.set_submodule(name, layer.get_base_layer())
    if hasattr(model, "peft_config"):
        del model.peft_config

    # PEFT loads a saved embedding only into a model of its size.
    if resolved.lora and resolved.lora.saved.vocabulary:
        model.resize_token_embeddings(resolved.lora.saved.vocabulary, mean_resizing=False)
    trainable: nn.Module = model.requires_grad_(True)
    return trainable


def _load_config_with_changes(resolved: ResolvedModel, folder: Path) -> transformers.PreTrainedConfig:
    """Return the folder's config as transformers reads it, with only the job's changes applied.

    The changes are the job's overrides and the reduced number of layers. Every other value is left for transformers to
    interpret, so that a config which xbackend misreads gives a different model here.
    """
    values, _ = transformers.PreTrainedConfig.get_config_dict(folder)

    # The changes are the differences between the job's config and that of a job without overrides.
    spec = resolved.family
    unchanged = spec.merge(spec.read_config(values), {})
    for removed_key in unchanged.keys() - resolved.config.keys():
        values.pop(removed_key, None)

    inferred_keys = _list_inferred_keys(resolved)
    for key, value in resolved.config.items():
        if key in inferred_keys:
            # xbackend inferred this value. It is withheld, so that the stock libraries arrive at it by themselves.
            if key in resolved.overrides:
                values[key] = resolved.overrides[key]
        elif key not in unchanged or value != unchanged[key]:
            values[key] = value
    if is_scaled_config(values):
        values[QUANTIZATION_KEY]["dequantize"] = True
    values.setdefault("model_type", resolved.config["model_type"])

    with tempfile.TemporaryDirectory() as temporary_folder:
        Path(temporary_folder, "config.json").write_text(json.dumps(values), encoding="utf-8")
        config: transformers.PreTrainedConfig = transformers.AutoConfig.from_pretrained(
            temporary_folder, trust_remote_code=False
        )
    return config


def _list_inferred_keys(resolved: ResolvedModel) -> set[str]:
    """Return the config keys that follow from the weights, the continued adapter or the added tokens."""
    keys = set(resolved.changed_by_weights)
    if resolved.added_tokens:
        keys.add("vocab_size")
    if resolved.lora and resolved.lora.saved.vocabulary:
        keys.update(("vocab_size", "tie_word_embeddings"))
    return keys


def _load_with_diffusers(
    stock_class: DiffusersModel, path: Path, *, resolved: ResolvedModel, family: Family
) -> nn.Module | None:
    """Load a diffusion transformer from a folder that diffusers saved, or from a single file of weights.

    Returns None if `path` is neither.
    """
    stored_config = {}
    if (path / "config.json").is_file() and any(path.glob("diffusion_pytorch_model*.safetensors")):
        stored_config = stock_class.load_config(path)

    if stored_config.get("_class_name") != stock_class.__name__:
        file = path if path.is_file() else path / _DIFFUSERS_FILE
        if not file.is_file():
            return None
        model = family.build_plain()
        _load_single_file(model, file)
        return model

    changes = {}
    for key, argument in inspect.signature(stock_class.__init__).parameters.items():
        stored_value = stored_config.get(key, argument.default)
        if key in resolved.config and resolved.config[key] != stored_value:
            changes[key] = resolved.config[key]

    with quiet_diffusers():
        pretrained: nn.Module = stock_class.from_pretrained(
            path, torch_dtype=torch.float32, use_safetensors=True, **changes
        )
    return pretrained


def _load_single_file(model: nn.Module, file: Path) -> None:
    """Fill `model` from one file, with safetensors and torch alone.

    diffusers' `from_single_file` is not used, since it expects the names of the models' original trainers.
    """
    weights = {}
    with safe_open(file, framework="pt") as opened:
        stored_keys = set(opened.keys())
        for name in model.state_dict():
            weights[name] = opened.get_tensor(_find_stored_key(name, stored_keys))
    model.load_state_dict(weights)


def _find_stored_key(name: str, stored_keys: set[str]) -> str:
    """Return the key under which a single file has a tensor, or else `name`, which safetensors reports as missing."""
    for prefix in _FILE_PREFIXES:
        if prefix + name in stored_keys:
            return prefix + name
    return name
