"""The schema of a checkpoint's manifest, `checkpoint.json`, which records everything except the tensors.

This module does not import torch, so commands can inspect a checkpoint quickly. Format 1 is the earlier version of the
manifest, which can still be resumed. A fingerprint is a hash of the contents of weights or data.
"""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue, ValidationError

from xbackend.errors import InputError
from xbackend.job.fingerprint import fingerprint, sampled_fingerprint
from xbackend.job.hub import read_json
from xbackend.job.lora import LoraSettings
from xbackend.job.model import ResolvedModel
from xbackend.job.saved_modules import SavedModules
from xbackend.job.stored import StoredTensor, read_tensor_headers, stored_weights
from xbackend.rundir.checksums import compute_manifest_checksum
from xbackend.spec.registry import family_spec

#: Raise it only together with a migration from each earlier version, and keep that version's test fixture.
FORMAT_VERSION = 2
MANIFEST = "checkpoint.json"
#: The folder of the tokenizer and whatever else goes with the weights.
ASSETS = "assets"

#: Why a checkpoint was written: by the default timer, at an interval that the job states, on a stop, or at the end.
SaveReason = Literal["timer", "interval", "stop", "end"]
#: A resolved job as plain data: its tables by name.
StoredJob = dict[str, Any]


@dataclass(frozen=True)
class Position:
    """A run's progress: the number of optimizer updates made, and of samples consumed."""

    step: int = 0
    samples: int = 0


class DamagedCheckpointError(InputError):
    """A checkpoint's files are missing, or are not as they were written."""

    def __init__(self, folder: Path, cause: str) -> None:
        super().__init__(folder, cause)
        self.folder = folder
        #: The message without its advice. A run that falls back to an older checkpoint prints only this.
        self.description = f"the checkpoint {folder} is damaged: {cause}"

    def __str__(self) -> str:
        return f"{self.description}. Copy it again, or name an older one."


class LoraRecord(BaseModel):
    """A run's `[lora]` table, with its defaults filled in."""

    rank: int
    alpha: float
    rslora: bool
    dropout: float
    targets: list[str] | None
    #: The fingerprint of the adapter that the run started from, or None if it started a new one.
    adapter: str | None
    #: Patterns of the modules that train in full.
    train_modules: list[str] = []
    #: Whether the adapter that the run started from keeps the embedding and the head apart.
    unties_head: bool = False
    #: Whether that adapter has twice the rank and the alpha for the experts' `gate_up_proj`.
    doubles_fused_rank: bool = False


class ModelRecord(BaseModel):
    """A run's model and its initial weights. A LoRA run needs those weights again, as its frozen base."""

    # Mamba-2's config has an infinite limit, which pydantic would write as null.
    model_config = ConfigDict(ser_json_inf_nan="constants")

    family: str
    config: dict[str, Any]
    #: The folder, file or hub name that the model was loaded from. None for a preset or a bare config.
    location: str | None
    #: The fingerprint of the pretrained weights. None for random weights, which `seed` and `no_zeros` reproduce.
    fingerprint: str | None
    seed: int
    #: Whether weights that normally start constant were randomized too, as in a rehearsal (a trial at toy size).
    no_zeros: bool
    lora: LoraRecord | None
    #: For a diffusion model: the paths of `model.source`, and of each component such as the VAE.
    source: str | None = None
    components: dict[str, str] = {}
    #: The job's `model.added_tokens` and `model.freeze`. `config` has the size of the vocabulary with those tokens.
    added_tokens: list[str] = []
    freeze: list[str] = []
    #: The adapter that lay beside the pretrained weights and was merged into them. `fingerprint` does not cover it.
    merged_adapter: LoraRecord | None = None

    def to_resolved_model(self, base: str | None = None) -> ResolvedModel:
        """Return the model that this record describes. `base` is where the run's source is, if it has moved."""
        lora = None
        if self.lora:
            lora = LoraSettings(
                rank=self.lora.rank,
                alpha=self.lora.alpha,
                rslora=self.lora.rslora,
                dropout=self.lora.dropout,
                targets=tuple(self.lora.targets) if self.lora.targets else None,
                train_modules=tuple(self.lora.train_modules),
                saved=SavedModules(unties_head=self.lora.unties_head),
                doubles_fused_rank=self.lora.doubles_fused_rank,
            )
        model = ResolvedModel(
            family=family_spec(self.family),
            config=self.config,
            location=self.location,
            pretrained=bool(self.fingerprint),
            lora=lora,
            source=self.source,
            components=self.components,
            freeze=tuple(self.freeze),
        )
        if base:
            return _relocate_source(model, base)
        return model


def _relocate_source(model: ResolvedModel, base: str) -> ResolvedModel:
    """Return the model with `base` as its source, and as the path of each component that was in the old source."""
    components = {name: base if path == model.source else path for name, path in model.components.items()}

    # Trained weights that had a path of their own, outside the source, stay there if they still exist.
    location = base
    if model.source and model.location and model.location != model.source and Path(model.location).exists():
        location = model.location
    return replace(model, location=location, source=base, components=components)


class LossScaleRecord(BaseModel):
    """The state of fp16's dynamic loss scale."""

    value: float
    #: The updates since the scale last changed.
    quiet_steps: int


class InheritedSettings(BaseModel):
    """The settings that a resumed run inherits from this one, and that cannot be read from its resolved job."""

    #: `train.accumulation_steps` as the user stated it, or None if it was not stated.
    accumulation_steps: int | None = None
    #: The defaults that the run began with and that a later release changed, by dotted job key. None unsets a key.
    defaults: dict[str, JsonValue] = {}
    #: Whether the run began in format 1. Its model is then built from the source as that release built it.
    began_in_format_1: bool = False


class Manifest(BaseModel):
    """The contents of `checkpoint.json`. docs/resuming.md describes the format."""

    # The constructor takes the field names. The file has the aliases, so it must be written with `by_alias=True`.
    model_config = ConfigDict(populate_by_name=True, ser_json_inf_nan="constants")

    format_version: int = FORMAT_VERSION
    written_by: str
    step: int
    samples: int
    #: None in format 1, which did not record it.
    save_reason: SaveReason | None = Field(default=None, validation_alias="occasion", serialization_alias="occasion")
    #: A digest of the training set's length and its first samples. It identifies the order that `samples` counts in.
    data_digest: str = Field(validation_alias="data", serialization_alias="data")
    #: A hash of every byte of the training data. None in format 1.
    data_fingerprint: str | None = None
    optimizer_steps: int
    #: The kind of optimizer state. AdamW's is stored by parameter, and any other in one file per pipeline stage.
    optimizer: str = "adamw"
    loss_scale: LossScaleRecord | None
    model: ModelRecord
    #: The job with every default filled in. It is not validated, so that it can be read after the schema changes.
    job: StoredJob
    inherited_settings: InheritedSettings = Field(
        default=InheritedSettings(), validation_alias="carried", serialization_alias="carried"
    )
    #: Every other file that belongs to the checkpoint. Only these are ever deleted.
    files: list[str]
    #: The CRC-32 of each of `files`. Empty if the checkpoint has no checksums.
    checksums: dict[str, int] = {}
    #: The CRC-32 of this manifest's other values, if it was recorded.
    checksum: int | None = None

    @property
    def began_in_format_1(self) -> bool:
        return self.format_version == 1 or self.inherited_settings.began_in_format_1

    def resolved_model(self, base: str | None = None) -> ResolvedModel:
        """Return the run's model with its task. `base` is where the run's source is, if it has moved."""
        return replace(
            self.model.to_resolved_model(base),
            format_1=self.began_in_format_1,
            task_name=self.job["train"].get("objective"),
        )

    def has_data(self, *, digest: str, fingerprint: str) -> bool:
        """Return whether the run trained on this data. For format 1, only the digest can be compared."""
        return self.data_digest == digest and self.data_fingerprint in (None, fingerprint)


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint on disk, whose manifest has been read."""

    folder: Path
    manifest: Manifest

    @property
    def position(self) -> Position:
        return Position(self.manifest.step, self.manifest.samples)

    @property
    def precision(self) -> str:
        return str(self.manifest.job["train"]["precision"])

    @property
    def has_average(self) -> bool:
        """Whether the checkpoint holds a moving average of the weights."""
        return self.manifest.job.get("ema") is not None

    @property
    def stages(self) -> int:
        """The pipeline-parallel degree that wrote the checkpoint."""
        return int(self.manifest.job["parallel"]["pp"])


def record_model(
    model: ResolvedModel, weights: Path | None, *, seed: int, no_zeros: bool, format_version: int = FORMAT_VERSION
) -> ModelRecord:
    """Describe a model for a checkpoint, with fingerprints of its initial weights and of its initial adapter.

    `weights` is the path of the pretrained weights, or None for random ones. Pass a stored checkpoint's
    `format_version` to get a record that can be compared with it, since format 1 hashed only a sample of the bytes.
    """
    fingerprint_of = sampled_fingerprint if format_version == 1 else fingerprint

    weights_fingerprint = None
    if weights:
        weights_fingerprint = fingerprint_of(stored_weights(weights, format_1=model.format_1))

    return ModelRecord(
        family=model.family.name,
        config=dict(model.config),
        location=model.location,
        fingerprint=weights_fingerprint,
        seed=seed,
        no_zeros=no_zeros,
        lora=_record_lora(model.lora, fingerprint_of),
        source=model.source,
        components=dict(model.components),
        added_tokens=list(model.added_token_texts),
        freeze=list(model.freeze),
        merged_adapter=_record_lora(model.merged_adapter, fingerprint_of),
    )


def _record_lora(
    settings: LoraSettings | None, fingerprint_of: Callable[[Mapping[str, StoredTensor]], str]
) -> LoraRecord | None:
    """Describe a LoRA for a checkpoint, with the fingerprint of its adapter file if it has one."""
    if settings is None:
        return None
    adapter_fingerprint = None
    if settings.adapter:
        adapter_fingerprint = fingerprint_of(read_tensor_headers(settings.adapter))
    about_adapter = {"adapter": adapter_fingerprint, "unties_head": settings.saved.unties_head}
    return LoraRecord.model_validate(asdict(settings) | about_adapter)


def read_checkpoint(folder: Path) -> Checkpoint:
    """Read and check a checkpoint's manifest, and see that its other files exist. Raises Damaged if either fails."""
    try:
        content = read_json(folder / MANIFEST)
    except InputError as error:
        raise DamagedCheckpointError(folder, str(error).rstrip(".")) from None

    version = content.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(
            f"{folder} has checkpoint format {version}, but this xbackend reads up to {FORMAT_VERSION}. Upgrade it."
        )

    try:
        manifest = Manifest.model_validate(content)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(str(part) for part in problem["loc"])
        raise DamagedCheckpointError(folder, f"{key} in {MANIFEST}: {problem['msg']}") from None

    if manifest.checksum not in (None, compute_manifest_checksum(content)):
        raise checksum_mismatch_error(folder, MANIFEST)
    for name in manifest.files:
        if not (folder / name).is_file():
            raise DamagedCheckpointError(folder, f"it has no {name}")
    return Checkpoint(folder, manifest)


def checksum_mismatch_error(folder: Path, name: str) -> DamagedCheckpointError:
    """Return the error for a checkpoint whose file `name` fails its checksum."""
    return DamagedCheckpointError(folder, f"{name} is not as it was written")
