"""What a checkpoint of format 1 leaves unsaid, since its release had other defaults."""

from pydantic import JsonValue

from xbackend.job.file import JobFile
from xbackend.job.optimizer import ADAMWS
from xbackend.job.overrides import dotted
from xbackend.rundir.manifest import Carried, Manifest

#: How the keys begin that decide what is learned. The rest are about where and how fast.
_TRAINING_KEYS = (
    "data.",
    "prepare.",
    "diffusion.",
    "optimizer.",
    "schedule.",
    "lora.targets",
    "model.config.",
    "train.master_weights",
)


def carried_by(manifest: Manifest, file: JobFile) -> Carried:
    """Return what a checkpoint of any format hands on to `file`, the job that resumes it."""
    if manifest.format_version > 1:
        return manifest.carried
    return Carried(
        accumulation_steps=_accumulation_steps(manifest),
        defaults=_importers_defaults(manifest, file) | _defaults_of_format_1(manifest),
        began_in_format_1=True,
    )


def _accumulation_steps(manifest: Manifest) -> int:
    """Format 1 recorded only the global batch, so the accumulation steps are worked out from it."""
    train = manifest.job["train"]
    cluster = manifest.job["cluster"]
    parallel = manifest.job["parallel"]
    devices = cluster["nodes"] * cluster["devices_per_node"]
    replicas = devices // (parallel["tp"] * parallel["pp"] * parallel["cp"])
    return int(train["global_batch_size"] // (train["micro_batch_size"] * replicas))


def _importers_defaults(manifest: Manifest, file: JobFile) -> dict[str, JsonValue]:
    """Return the run's own values where today's importer implies others. None is for a key that the run left out."""
    before = dotted(manifest.job)
    now = dotted(file.job.model_dump(mode="json"))
    keys = [key for key in sorted(file.implied) if key.startswith(_TRAINING_KEYS)]
    return {key: before.get(key) for key in keys if before.get(key) != now.get(key)}


def _defaults_of_format_1(manifest: Manifest) -> dict[str, JsonValue]:
    """Return, for each key that the run left at its default, the value that now stands for that old default."""
    model = manifest.resolved_model()
    defaults = model.task.defaults_of_format_1(manifest.job, model.sizes)
    defaults["data.file_rules"] = 1
    if manifest.job["optimizer"]["name"] not in ADAMWS:
        defaults["optimizer.separate_embeddings"] = False
    if manifest.job["optimizer"]["name"] == "adafactor":
        defaults["optimizer.options.relative_step"] = True
    return defaults
