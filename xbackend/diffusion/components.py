"""Loads a diffusion model's frozen VAE, text encoders and tokenizers, as plain diffusers and transformers objects.

A component is identified by its name in the diffusers pipeline, such as `vae` or `text_encoder_2`. Its location is a
path, a hub name, or `RANDOM` for generated weights.
"""

import contextlib
import math
import tempfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from safetensors.torch import load_file, save_model
from torch import Tensor, nn

from xbackend.data.tokenizer import stock_byte_tokenizer
from xbackend.diffusion.family import DiffusionFamily, StockTextEncoder, StockTokenizer, StockVae
from xbackend.diffusion.noise import Draws
from xbackend.errors import InputError
from xbackend.job.adapters import ADAPTER_FORMATS, PEFT_CONFIG
from xbackend.job.components import fetch_component
from xbackend.job.diffusion_tables import Prepare
from xbackend.job.hub import read_json
from xbackend.job.model import ResolvedModel
from xbackend.job.stored import (
    StoredTensor,
    component_weights,
    unread_files,
    unread_files_warning,
    unused_tensors_warning,
)
from xbackend.libraries.quiet import quiet_transformers
from xbackend.messages import note
from xbackend.spec.diffusion import RANDOM, VAE

#: This tensor identifies a VAE checkpoint with the names of the original latent diffusion (LDM) code.
_LDM_TENSOR = "encoder.down.0.block.0.conv1.weight"
#: The modules of such a checkpoint that diffusers converts. Any other tensor is reported as unused.
_LDM_MODULES = ("encoder.", "decoder.", "quant_conv.", "post_quant_conv.")
#: A language model that serves as a text encoder needs no head.
_UNUSED_ENCODER_TENSORS = {"lm_head.weight"}
_ENCODER_WEIGHTS_FILE = "model.safetensors"
_MAX_ERROR_CHARACTERS = 300


class Components:
    """Loads the frozen components of one model. A missing tensor is an error, and an unused one gets a warning."""

    def __init__(self, model: ResolvedModel, family: DiffusionFamily) -> None:
        self._model = model
        self._family = family
        self._spec = family.spec
        transformers.utils.logging.disable_progress_bar()

    def load_vae(self, device: torch.device, settings: Prepare) -> StockVae:
        """Return the VAE on `device`, ready to encode and decode."""
        dtype = self._family.dtype
        if dtype == torch.float16:
            dtype = torch.float32  # These VAEs overflow in fp16.

        vae = self.load_unmodified_vae()
        # Bypass diffusers' override of `to`, which prints a warning for every change of dtype.
        nn.Module.to(vae, device, dtype)
        vae.eval().requires_grad_(False)
        vae.use_tiling = bool(settings.vae_tiling)
        vae.use_slicing = settings.vae_slicing
        return vae

    def load_unmodified_vae(self) -> StockVae:
        """Return the VAE on the host, in the dtype that it is stored in."""
        if not self._is_random(VAE):
            return self._read_vae(read_values=True)

        vae = self._build_vae()
        _fill_with_random_weights(vae)
        return vae

    def load_text_encoder(self, name: str, device: torch.device, *, in_4bit: bool) -> StockTextEncoder:
        """Return the frozen text encoder `name` on `device`. `in_4bit` quantises only encoders marked `is_large`."""
        dtype = self._family.dtype
        options = self._get_config_overrides(name)
        if in_4bit and self._spec.text_encoders[name].is_large:
            options["quantization_config"] = transformers.BitsAndBytesConfig(
                load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
            )

        with self.open_encoder_folder(name) as folder, self._explain_load_errors(name):
            encoder, loading_info = self._get_encoder_class(name).from_pretrained(
                folder,
                dtype=dtype,
                device_map={"": device},
                output_loading_info=True,
                use_safetensors=True,
                **options,
            )
        self._check_loading_info(name, loading_info)

        for module in encoder.modules():
            # On CPUs with AVX512-BF16, bitsandbytes would pick a kernel that rounds to bf16 and fails on some widths.
            if hasattr(module, "support_avx512bf16_for_cpu"):
                module.support_avx512bf16_for_cpu = False
        return encoder.eval().requires_grad_(False)

    def load_tokenizer(self, name: str) -> StockTokenizer:
        """Return the tokenizer `name`. One that has no padding token pads with its end token."""
        if self._is_random(name):
            tokenizer = stock_byte_tokenizer()
            tokenizer.pad_token = tokenizer.eos_token
            return tokenizer

        path = fetch_component(self._spec, name, self._model.components, weights=False)
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(path, trust_remote_code=False)
        except Exception as error:  # The parsers' and transformers' errors have no common base.
            raise _make_load_error(name, path, _get_first_line(str(error).strip())) from None

        # If the vocabulary file is missing, transformers returns an empty tokenizer instead of raising.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise _make_load_error(name, path, "it has no vocabulary")
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        return tokenizer

    def check(self, name: str) -> None:
        """Validate the VAE or text encoder `name` from its files' headers, with the errors and warnings of a load."""
        if name == VAE:
            self._read_vae(read_values=False)
            return

        encoder_class = self._get_encoder_class(name)
        with self.open_encoder_folder(name) as folder, self._explain_load_errors(name), quiet_transformers():
            config = encoder_class.config_class.from_pretrained(folder, **self._get_config_overrides(name))
            weights = _as_meta_tensors(component_weights(folder))
            _, loading_info = encoder_class.from_pretrained(
                None, config=config, state_dict=weights, device_map="meta", output_loading_info=True
            )
        self._check_loading_info(name, loading_info)

    @contextlib.contextmanager
    def open_encoder_folder(self, name: str) -> Iterator[Path]:
        """Yield a folder that contains the text encoder `name` in the layout of `save_pretrained`.

        For a random encoder, or one that is a single file, the folder is temporary.
        """
        path = None if self._is_random(name) else self._locate(name)
        if path is not None and path.is_dir():
            yield path
            return

        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            if path is None:
                self._write_random_encoder(name, folder)
            else:
                self._link_single_file_encoder(name, path, folder)
            yield folder

    def _write_random_encoder(self, name: str, folder: Path) -> None:
        encoder_class = self._get_encoder_class(name)
        encoder = encoder_class(encoder_class.config_class(**self._get_config_overrides(name)))
        _fill_with_random_weights(encoder)

        # In transformers 5, the encoder's own `save_pretrained` writes on the first rank only.
        encoder.config.save_pretrained(folder)
        save_model(encoder, str(folder / _ENCODER_WEIGHTS_FILE), {"format": "pt"})

    def _link_single_file_encoder(self, name: str, weights_file: Path, folder: Path) -> None:
        """Put a link to `weights_file` into `folder`, with the config that transformers needs to load it."""
        config = self._find_config_for_file(name, weights_file) | self._get_config_overrides(name)
        self._get_encoder_class(name).config_class(**config).save_pretrained(folder)
        (folder / _ENCODER_WEIGHTS_FILE).symlink_to(weights_file)

    def _is_random(self, name: str) -> bool:
        return self._model.components.get(name) == RANDOM

    def _locate(self, name: str) -> Path:
        """Return the folder or the file of a component, which is downloaded if need be."""
        return fetch_component(self._spec, name, self._model.components)

    def _get_config_overrides(self, name: str) -> dict[str, Any]:
        """Return a copy of the job's `model.config.<name>`, which is empty if the job sets nothing there."""
        return dict(self._model.config.get(name, {}))

    def _get_encoder_class(self, name: str) -> StockTextEncoder:
        return getattr(transformers, self._spec.text_encoders[name].stock_class)

    def _build_vae(self) -> StockVae:
        return self._family.vae_class.from_config(dict(self._model.config[VAE]))

    def _read_vae(self, *, read_values: bool) -> StockVae:
        """Load the VAE from its files. Without `read_values`, only their headers are read, into meta tensors."""
        path = self._locate(VAE)
        with torch.device("meta"):
            vae = self._build_vae()

        try:
            stored = component_weights(path, format_1=self._model.format_1)
            weights = _read_tensors(stored) if read_values else _as_meta_tensors(stored)

            unconverted = []
            if _LDM_TENSOR in weights:
                from diffusers.loaders.single_file_utils import convert_ldm_vae_checkpoint

                unconverted = [name for name in weights if not name.startswith(_LDM_MODULES)]
                weights = convert_ldm_vae_checkpoint(weights, vae.config)
            mismatch = vae.load_state_dict(weights, strict=False, assign=True)
        except (OSError, KeyError, RuntimeError, SafetensorError) as error:
            message = " ".join(str(error).split())
            raise _make_load_error(VAE, path, message[:_MAX_ERROR_CHARACTERS]) from None

        if mismatch.missing_keys:
            raise _make_load_error(VAE, path, f"it has no weights for {mismatch.missing_keys[0]}")
        self._warn_about_unused_weights(VAE, [*unconverted, *mismatch.unexpected_keys])
        return vae

    @contextlib.contextmanager
    def _explain_load_errors(self, name: str) -> Iterator[None]:
        """Convert a library's error inside the block to an InputError that names the component and its location."""
        try:
            yield
        except (OSError, ValueError, RuntimeError, SafetensorError) as error:
            raise _make_load_error(name, self._model.components[name], _get_first_line(str(error))) from None

    def _check_loading_info(self, name: str, loading_info: Mapping[str, Collection[str]]) -> None:
        """Raise InputError if a tensor is missing, which transformers would have initialised randomly."""
        missing = set(loading_info["missing_keys"]) - _UNUSED_ENCODER_TENSORS
        if missing:
            raise _make_load_error(name, self._model.components[name], f"it has no weights for {min(missing)}")
        self._warn_about_unused_weights(name, loading_info["unexpected_keys"])

    def _warn_about_unused_weights(self, name: str, unused_tensors: Collection[str]) -> None:
        """Print warnings for checkpoint tensors that the component does not use, and for unread weight files."""
        if self._is_random(name):
            return

        path = self._locate(name)
        if unused_tensors:
            warning = unused_tensors_warning(path, unused_tensors, f"model.config.{name}")
            note(f"warning: {warning}")

        unread = unread_files(path, format_1=self._model.format_1 and name == VAE)
        if name != VAE and (path / PEFT_CONFIG).is_file():
            # transformers applies an adapter that lies beside an encoder.
            unread = [file for file in unread if file.name != ADAPTER_FORMATS["peft"].file]
        if unread:
            note(f"warning: {unread_files_warning(path, unread)}")

    def _find_config_for_file(self, name: str, file: Path) -> dict[str, Any]:
        """Return the config of a text encoder that is a single file: from `model.source`, or else from beside it."""
        locations = {name: self._model.source} if self._model.source else {}
        with contextlib.suppress(InputError):
            source_folder = fetch_component(self._spec, name, locations, weights=False)
            return read_json(source_folder / "config.json")

        neighbour = file.parent / "config.json"
        if neighbour.is_file():
            return read_json(neighbour)
        if name not in self._model.config:
            raise _make_load_error(name, file, "neither model.source nor its own folder has a config.json for it")
        return {}


def _read_tensors(stored: Mapping[str, StoredTensor]) -> dict[str, Tensor]:
    tensors = {}
    for file in sorted({tensor.file for tensor in stored.values()}):
        tensors.update(load_file(file))
    return tensors


def _as_meta_tensors(stored: Mapping[str, StoredTensor]) -> dict[str, Tensor]:
    return {name: torch.empty(tensor.shape, device="meta") for name, tensor in stored.items()}


@torch.no_grad()
def _fill_with_random_weights(model: nn.Module) -> None:
    """Give `model` weights that are the same on every machine, and that keep the size of its activations."""
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1:
            fan_in = math.prod(parameter.shape[1:])
            parameter.copy_(Draws(seed=0).normal(name, parameter.shape) / math.sqrt(fan_in))
        elif name.endswith("weight"):
            parameter.fill_(1)
        else:
            parameter.zero_()


def _get_first_line(text: str) -> str:
    return text.partition("\n")[0]


def _make_load_error(name: str, location: Path | str, cause: str) -> InputError:
    return InputError(f"the {name} at {location} cannot be loaded: {cause.rstrip('.')}. Check model.components.{name}.")
