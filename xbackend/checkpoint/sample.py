"""`xb sample`: generating from a checkpoint, with the stock model on one device."""

from xbackend import open_backend
from xbackend.checkpoint.manifest import ASSETS, Checkpoint
from xbackend.checkpoint.weights import TrainedModel
from xbackend.errors import InputError
from xbackend.family import Sampling


def sample(
    checkpoint: Checkpoint, request: Sampling, seed: int, platform: str | None, emulate: bool, base: str | None
) -> str:
    assets = checkpoint.folder / ASSETS
    if not (assets / "tokenizer_config.json").is_file():
        raise InputError(
            f"{checkpoint.folder} has no tokenizer: the run read token files, and its job did not set data.tokenizer. "
            "Set it and train one more update, or use `xb export` and a tokenizer of your own."
        )
    with open_backend(platform, emulate=emulate) as backend:
        model = TrainedModel(checkpoint, checkpoint.precision, base)
        weights = {name: model.read(name) for name in model.model_names}
        backend.seed(seed)
        return model.family.sample(weights, assets, request, backend.device)
