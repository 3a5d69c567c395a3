"""Exporting a causal language model, and generating text with it."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from xbackend.backend import Backend
from xbackend.checkpoint.model_export import ModelExport
from xbackend.checkpoint.weights import TrainedModel
from xbackend.data.samples import Values
from xbackend.data.tokenizer import BYTES
from xbackend.errors import InputError
from xbackend.family import Decoding, Family, Sampling, TextFamily
from xbackend.job.schema import Job
from xbackend.job.stored import TRANSFORMERS_STEM
from xbackend.rundir.manifest import Checkpoint
from xbackend.runplan import Setup
from xbackend.task import SampleRequest, Task

from . import assets

_DEFAULT_MAX_TOKENS = 100
#: A lower temperature means greedy decoding. Sampling would give the same token, and the division could overflow.
_MIN_TEMPERATURE = 1e-6


class LanguageTask(Task):
    """A task whose samples hold `tokens` and `labels`, both (sequence,). A negative label adds nothing to the loss."""

    def largest_values(self, job: Job, family: Family) -> Values:
        zeros = np.zeros(job.data.seq_len, np.int64)
        return {"tokens": zeros, "labels": zeros}

    def tokenizer_location(self, setup: Setup) -> str | None:
        """Return the folder or hub name of the tokenizer that the run's exports get, or "bytes", or None."""
        return setup.job.data.tokenizer or self.model.tokenizer_location or BYTES

    def checkpoint_assets(self, setup: Setup) -> dict[str, bytes]:
        return assets.gather_assets(
            source=self.model.location,
            tokenizer_location=self.tokenizer_location(setup),
            is_tokenizer_required=setup.job.data.tokenizer is not None,
            added_tokens=self.model.added_token_texts,
        )

    def export_formats(self, *, as_adapter: bool) -> list[str]:
        if as_adapter:
            return ["peft"]
        return []

    def write_model(self, export: ModelExport, folder: Path) -> None:
        export.write_config(folder)
        export.write_weights(folder, stem=TRANSFORMERS_STEM)

    def write_assets(self, checkpoint: Checkpoint, folder: Path) -> None:
        assets.export_assets(checkpoint, self.model.location, folder)

    def sample(self, request: SampleRequest, load_model: Callable[[], TrainedModel], backend: Backend) -> str:
        """Return the prompt and its continuation."""
        trained = load_model()
        family = trained.family.base
        assert isinstance(family, TextFamily)

        with assets.open_checkpoint_assets(request.checkpoint, self.model.location) as checkpoint_assets:
            if checkpoint_assets.tokenizer is None:
                raise InputError(
                    f"{request.checkpoint.folder} has no tokenizer: the run read token files, and its job did not set "
                    "data.tokenizer. Set it and train one more update, or use `xb export` and a tokenizer of your own."
                )
            weights = {name: trained.read(name) for name in trained.model_names}
            backend.seed(request.seed or 0)
            return family.sample(weights, checkpoint_assets.folder, _make_sampling_settings(request), backend.device)


def _make_sampling_settings(request: SampleRequest) -> Sampling:
    decoding = read_decoding(request, default_max_tokens=_DEFAULT_MAX_TOKENS)
    return Sampling(
        prompt=request.prompt, max_tokens=decoding.max_tokens, temperature=decoding.temperature, top_p=decoding.top_p
    )


def read_decoding(request: SampleRequest, *, default_max_tokens: int) -> Decoding:
    """Return the decoding settings of a request, with defaults for the options that the user left out."""
    temperature = request.options.get("temperature", 0.0)
    if temperature < _MIN_TEMPERATURE:
        temperature = 0.0
    return Decoding(
        max_tokens=request.options.get("max_tokens", default_max_tokens),
        temperature=temperature,
        top_p=request.options.get("top_p", 1.0),
    )
