"""A diffusion model's frozen components, as the stock libraries' objects and as their folders."""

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

from xbackend.data.tokenizer import stock_byte_tokenizer
from xbackend.diffusion.family import DiffusionFamily
from xbackend.diffusion.noise import Draws
from xbackend.errors import InputError
from xbackend.job.adapters import FORMS, PEFT_CONFIG
from xbackend.job.components import locate
from xbackend.job.diffusion_tables import Prepare
from xbackend.job.hub import read_json
from xbackend.job.model import ResolvedModel
from xbackend.job.stored import StoredTensor, stored_weights, unread_files, unread_files_warning, unused_tensors_warning
from xbackend.libraries.quiet import quiet_transformers
from xbackend.messages import note
from xbackend.spec.diffusion import RANDOM, VAE

#: What diffusers converts of a VAE that has the names of the original latent diffusion code.
_LDM_MODULES = ("encoder.", "decoder.", "quant_conv.", "post_quant_conv.")


class Components:
    def __init__(self, model: ResolvedModel, family: DiffusionFamily) -> None:
        self._model, self._family, self._spec = model, family, family.spec
        transformers.utils.logging.disable_progress_bar()

    def vae(self, device: torch.device, settings: Prepare) -> Any:
        # These VAEs overflow in fp16.
        dtype = torch.float32 if self._family.dtype == torch.float16 else self._family.dtype
        vae = torch.nn.Module.to(self.stock_vae(), device, dtype).eval().requires_grad_(False)
        vae.use_tiling = bool(settings.vae_tiling)
        vae.use_slicing = settings.vae_slicing
        return vae

    def stock_vae(self) -> Any:
        if self._model.components.get(VAE) == RANDOM:
            return _randomised(self._family.vae_class.from_config(dict(self._model.config[VAE])))
        return self._stored_vae(with_values=True)

    def _stored_vae(self, with_values: bool) -> Any:
        path = locate(self._spec, VAE, self._model.components)
        with torch.device("meta"):
            vae = self._family.vae_class.from_config(dict(self._model.config[VAE]))
        try:
            stored = stored_weights(path, format_1=self._model.format_1)
            if with_values:
                files = sorted({tensor.file for tensor in stored.values()})
                weights = {name: tensor for file in files for name, tensor in load_file(file).items()}
            else:
                weights = _without_values(stored)
            left_out = []
            if "encoder.down.0.block.0.conv1.weight" in weights:
                from diffusers.loaders.single_file_utils import convert_ldm_vae_checkpoint

                left_out = [name for name in weights if not name.startswith(_LDM_MODULES)]
                weights = convert_ldm_vae_checkpoint(weights, vae.config)
            report = vae.load_state_dict(weights, strict=False, assign=True)
        except (OSError, KeyError, RuntimeError, SafetensorError) as error:
            raise _unusable(VAE, path, " ".join(str(error).split())[:300]) from None
        if report.missing_keys:
            raise _unusable(VAE, path, f"it has no weights for {report.missing_keys[0]}")
        self._report_unused(VAE, [*left_out, *report.unexpected_keys])
        return vae

    def check(self, name: str) -> None:
        """Say what loading the VAE or a text encoder would say, from its files' headers alone."""
        if name == VAE:
            self._stored_vae(with_values=False)
            return
        kind = getattr(transformers, self._spec.text_encoders[name].stock_class)
        with self.encoder_folder(name) as folder, self._loading(name), quiet_transformers():
            config = kind.config_class.from_pretrained(folder, **self._model.config.get(name, {}))
            weights = _without_values(stored_weights(folder))
            _, report = kind.from_pretrained(
                None, config=config, state_dict=weights, device_map="meta", output_loading_info=True
            )
        self._judge_encoder(name, report)

    @contextlib.contextmanager
    def _loading(self, name: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, RuntimeError, SafetensorError) as error:
            raise _unusable(name, self._model.components[name], str(error).partition("\n")[0]) from None

    def _judge_encoder(self, name: str, report: Mapping[str, Collection[str]]) -> None:
        # transformers would go on with random ones. No language model's head is used.
        missing = sorted(set(report["missing_keys"]) - {"lm_head.weight"})
        if missing:
            raise _unusable(name, self._model.components[name], f"it has no weights for {missing[0]}")
        self._report_unused(name, report["unexpected_keys"])

    def _report_unused(self, name: str, tensors: Collection[str]) -> None:
        if self._model.components[name] == RANDOM:
            return
        path = locate(self._spec, name, self._model.components)
        if tensors:
            note(f"warning: {unused_tensors_warning(path, tensors, f'model.config.{name}')}")
        unread = unread_files(path, format_1=self._model.format_1 and name == VAE)
        if name != VAE and (path / PEFT_CONFIG).is_file():
            # transformers applies an adapter that lies beside an encoder.
            unread = [file for file in unread if file.name != FORMS["peft"].file]
        if unread:
            note(f"warning: {unread_files_warning(path, unread)}")

    def text_encoder(self, name: str, device: torch.device, in_4bit: bool) -> Any:
        encoder, dtype = self._spec.text_encoders[name], self._family.dtype
        options: dict[str, Any] = dict(self._model.config.get(name, {}))
        if in_4bit and encoder.is_large:
            options["quantization_config"] = transformers.BitsAndBytesConfig(
                load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
            )
        kind = getattr(transformers, encoder.stock_class)
        with self.encoder_folder(name) as folder, self._loading(name):
            model, report = kind.from_pretrained(
                folder,
                dtype=dtype,
                device_map={"": device},
                output_loading_info=True,
                use_safetensors=True,
                **options,
            )
        self._judge_encoder(name, report)
        for module in model.modules():
            # Some processors would get a kernel of bitsandbytes' that rounds to bf16 and fails on some widths.
            if hasattr(module, "support_avx512bf16_for_cpu"):
                module.support_avx512bf16_for_cpu = False
        return model.eval().requires_grad_(False)

    def tokenizer(self, name: str) -> Any:
        if self._model.components.get(name) == RANDOM:
            tokenizer = stock_byte_tokenizer()
            tokenizer.pad_token = tokenizer.eos_token
            return tokenizer
        path = locate(self._spec, name, self._model.components, weights=False)
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(path, trust_remote_code=False)
        except Exception as error:  # The parsers' and transformers' errors have no common base.
            raise _unusable(name, path, str(error).strip().partition("\n")[0]) from None
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise _unusable(name, path, "it has no vocabulary")
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        return tokenizer

    @contextlib.contextmanager
    def encoder_folder(self, name: str) -> Iterator[Path]:
        """A text encoder as `save_pretrained` would have left it."""
        kind, config = (
            getattr(transformers, self._spec.text_encoders[name].stock_class),
            self._model.config.get(name, {}),
        )
        path = None if self._model.components.get(name) == RANDOM else locate(self._spec, name, self._model.components)
        if path and path.is_dir():
            yield path
            return
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            if path is None:
                # Not by its own `save_pretrained`, which in transformers 5 writes on the first rank only.
                model = _randomised(kind(kind.config_class(**config)))
                model.config.save_pretrained(folder)
                save_model(model, str(folder / "model.safetensors"), {"format": "pt"})
            else:
                kind.config_class(**self._config_for_file(name, path) | config).save_pretrained(folder)
                (folder / "model.safetensors").symlink_to(path)
            yield folder

    def _config_for_file(self, name: str, file: Path) -> dict[str, Any]:
        with contextlib.suppress(InputError):
            return read_json(
                locate(self._spec, name, {name: self._model.source} if self._model.source else {}, False)
                / "config.json"
            )
        if (file.parent / "config.json").is_file():
            return read_json(file.parent / "config.json")
        if name not in self._model.config:
            raise _unusable(name, file, "neither model.source nor its own folder has a config.json for it")
        return {}


def _without_values(stored: Mapping[str, StoredTensor]) -> dict[str, torch.Tensor]:
    return {name: torch.empty(tensor.shape, device="meta") for name, tensor in stored.items()}


@torch.no_grad()
def _randomised(model: Any) -> Any:
    """The same on every machine, and with activations that keep their size."""
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1:
            parameter.copy_(Draws(0).normal(name, parameter.shape) / math.sqrt(math.prod(parameter.shape[1:])))
        else:
            parameter.fill_(name.endswith("weight"))
    return model


def _unusable(name: str, place: object, cause: str) -> InputError:
    return InputError(f"the {name} at {place} cannot be loaded: {cause.rstrip('.')}. Check model.components.{name}.")
