"""`checkpoint.json`: all that a checkpoint holds beside its tensors. Reading it needs no torch."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, JsonValue, ValidationError

from xbackend.errors import InputError
from xbackend.job.fingerprint import fingerprint, sampled_fingerprint
from xbackend.job.hub import read_json
from xbackend.job.lora import LoraSettings
from xbackend.job.model import ResolvedModel
from xbackend.job.stored import stored_weights, tensors_in
from xbackend.rundir.checksums import manifest_checksum
from xbackend.spec.registry import family_spec

#: Raise it only together with a migration from each earlier version, and keep that version's test fixture.
FORMAT_VERSION = 2
MANIFEST = "checkpoint.json"
#: The folder of the tokenizer and whatever else goes with the weights.
ASSETS = "assets"

#: Why a checkpoint was written: by the default timer, at an interval that the job states, on a stop, or at the end.
Occasion = Literal["timer", "interval", "stop", "end"]


@dataclass(frozen=True)
class Position:
    """How far a run has come."""

    step: int = 0
    samples: int = 0


class Damaged(InputError):
    def __init__(self, folder: Path, cause: str) -> None:
        super().__init__(folder, cause)
        self.folder, self.finding = folder, f"the checkpoint {folder} is damaged: {cause}"

    def __str__(self) -> str:
        return f"{self.finding}. Copy it again, or name an older one."


class LoraRecord(BaseModel):
    rank: int
    alpha: float
    rslora: bool
    dropout: float
    targets: list[str] | None
    #: The fingerprint of the adapter that it began with.
    adapter: str | None


class ModelRecord(BaseModel):
    """What the model is, and the weights that it began with, which for LoRA are still the frozen ones."""

    family: str
    config: dict[str, Any]
    location: str | None
    #: Of the pretrained weights. None for random ones, which `seed` and `no_zeros` make again.
    fingerprint: str | None
    seed: int
    no_zeros: bool
    lora: LoraRecord | None
    #: For diffusion: where `model.source` and each component were.
    source: str | None = None
    components: dict[str, str] = {}

    def resolved(self, base: str | None = None) -> ResolvedModel:
        """`base` takes the place of the source, or of the frozen transformer where there was none."""
        lora = None
        if stored := self.lora:
            targets = tuple(stored.targets) if stored.targets else None
            lora = LoraSettings(stored.rank, stored.alpha, stored.rslora, stored.dropout, targets)
        location, source, components = self.location, self.source, self.components
        if base:
            components = {name: base if place == source else place for name, place in components.items()}
            # A transformer that had a path of its own, and is still there, stays.
            is_apart = source and location and location != source and Path(location).exists()
            location, source = location if is_apart else base, base
        spec = family_spec(self.family)
        return ResolvedModel(spec, self.config, location, bool(self.fingerprint), lora, source, components)


class LossScaleRecord(BaseModel):
    value: float
    quiet_steps: int


class Carried(BaseModel):
    """What a resume must know of how the run was asked for, and the resolved job no longer shows."""

    #: `train.accumulation_steps` as the job stated it, if it did.
    accumulation_steps: int | None = None
    #: By dotted key, the defaults that the run began with and that have since changed. None leaves a key out.
    defaults: dict[str, JsonValue] = {}
    #: The run began in format 1, and goes on as the model that its release made of the source.
    began_in_format_1: bool = False


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    written_by: str
    step: int
    samples: int
    #: None in format 1, which did not record it.
    occasion: Occasion | None = None
    #: The digest of the data that `samples` counts.
    data: str
    #: Of every byte of the training data. None in format 1.
    data_fingerprint: str | None = None
    optimizer_steps: int
    #: Whose state it has. Any but adamw's is in a file for each pipeline stage.
    optimizer: str = "adamw"
    loss_scale: LossScaleRecord | None
    model: ModelRecord
    #: Kept as plain data, so that a checkpoint opens whatever keys a job may come to have.
    job: dict[str, Any]
    carried: Carried = Carried()
    #: Every other file that belongs to the checkpoint. Only these are ever deleted.
    files: list[str]
    #: The CRC-32 of each of those, and of this manifest's other values. They may be absent.
    checksums: dict[str, int] = {}
    checksum: int | None = None

    @property
    def began_in_format_1(self) -> bool:
        return self.format_version == 1 or self.carried.began_in_format_1

    def resolved_model(self, base: str | None = None) -> ResolvedModel:
        """Return the run's model with its task. `base` is where the run's source is, if it has moved."""
        return replace(
            self.model.resolved(base), format_1=self.began_in_format_1, task_name=self.job["train"].get("objective")
        )

    def has_data(self, *, digest: str, fingerprint: str) -> bool:
        """Whether the run was reading this data, as far as its checkpoint tells."""
        return self.data == digest and self.data_fingerprint in (None, fingerprint)


@dataclass(frozen=True)
class Checkpoint:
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
        return self.manifest.job.get("ema") is not None

    @property
    def stages(self) -> int:
        return int(self.manifest.job["parallel"]["pp"])


def record_model(
    model: ResolvedModel, weights: Path | None, *, seed: int, no_zeros: bool, format_version: int = FORMAT_VERSION
) -> ModelRecord:
    """`format_version` chooses the rule of the fingerprints, so that the record compares with a checkpoint's."""
    fingerprint_of = sampled_fingerprint if format_version == 1 else fingerprint
    lora = None
    if settings := model.lora:
        adapter = settings.adapter and fingerprint_of(tensors_in(settings.adapter))
        lora = LoraRecord.model_validate(asdict(settings) | {"adapter": adapter})
    return ModelRecord(
        family=model.family.name,
        config=dict(model.config),
        location=model.location,
        fingerprint=fingerprint_of(stored_weights(weights, format_1=model.format_1)) if weights else None,
        seed=seed,
        no_zeros=no_zeros,
        lora=lora,
        source=model.source,
        components=dict(model.components),
    )


def read_checkpoint(folder: Path) -> Checkpoint:
    """Of its other files, this only sees that they are there."""
    try:
        content = read_json(folder / MANIFEST)
    except InputError as error:
        raise Damaged(folder, str(error).rstrip(".")) from None
    version = content.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(
            f"{folder} has checkpoint format {version}, but this xbackend reads up to {FORMAT_VERSION}. Upgrade it."
        )
    try:
        manifest = Manifest.model_validate(content)
    except ValidationError as error:
        problem = error.errors()[0]
        raise Damaged(folder, f"{'.'.join(map(str, problem['loc']))} in {MANIFEST}: {problem['msg']}") from None
    if manifest.checksum not in (None, manifest_checksum(content)):
        raise altered(folder, MANIFEST)
    if missing := [name for name in manifest.files if not (folder / name).is_file()]:
        raise Damaged(folder, f"it has no {missing[0]}")
    return Checkpoint(folder, manifest)


def altered(folder: Path, name: str) -> Damaged:
    return Damaged(folder, f"{name} is not as it was written")
