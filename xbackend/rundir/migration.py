"""Let a run that was checkpointed in format 1 resume with the defaults that it began with.

Some job defaults have changed since the release that wrote checkpoint format 1. A resumed run must not switch to the
new ones silently. A newer checkpoint records its old defaults by dotted job key, such as `{"data.last_batch": "fill"}`.
Format 1 has no such record, so this module reconstructs one from `manifest.job`, the stored job as nested dicts.

The caller drops every key that the resuming job states, so nothing here can override a user's explicit value.
"""

from pydantic import JsonValue

from xbackend.job.file import JobFile
from xbackend.job.optimizer import ADAMW_OPTIMIZERS
from xbackend.job.overrides import flatten_to_dotted_keys
from xbackend.rundir.manifest import InheritedSettings, Manifest

#: Prefixes of the job keys that affect what the model learns. The other keys affect only locations and speed.
_TRAINING_KEY_PREFIXES = (
    "data.",
    "prepare.",
    "diffusion.",
    "optimizer.",
    "schedule.",
    "lora.targets",
    "model.config.",
    "train.master_weights",
)
#: `data.file_rules` is the version of the rules that select a data folder's files. Version 1 goes by file extension
#: alone. Version 2, the default, also recognizes files that are not training data, such as `test.jsonl`.
_FILE_RULES_OF_FORMAT_1 = 1


def read_inherited_settings(manifest: Manifest, file: JobFile) -> InheritedSettings:
    """Return a checkpoint's `InheritedSettings` record, which is reconstructed if the checkpoint is of format 1.

    Args:
        manifest: The manifest of the checkpoint to resume.
        file: The job that resumes it.
    """
    if manifest.format_version > 1:
        return manifest.inherited_settings
    return InheritedSettings(
        accumulation_steps=_derive_accumulation_steps(manifest),
        defaults=_find_old_importer_defaults(manifest, file) | _find_old_job_defaults(manifest),
        began_in_format_1=True,
    )


def _derive_accumulation_steps(manifest: Manifest) -> int:
    """Return global batch / (micro-batch x data-parallel replicas). Format 1 recorded only the global batch."""
    train = manifest.job["train"]
    cluster = manifest.job["cluster"]
    parallel = manifest.job["parallel"]
    devices = cluster["nodes"] * cluster["devices_per_node"]
    replicas = devices // (parallel["tp"] * parallel["pp"] * parallel["cp"])
    return int(train["global_batch_size"] // (train["micro_batch_size"] * replicas))


def _find_old_importer_defaults(manifest: Manifest, file: JobFile) -> dict[str, JsonValue]:
    """Return the checkpoint's values of the training keys that the importer now fills in differently.

    A job may be another trainer's script or config. The importer then adds keys to imitate that trainer, such as
    `data.subfolders = false` for diffusion-pipe, and `file.importer_default_keys` lists them. For a native job file it
    is empty. A value of None in the result means that the checkpoint's job did not have the key.
    """
    stored_values = flatten_to_dotted_keys(manifest.job)
    current_values = flatten_to_dotted_keys(file.job.model_dump(mode="json"))

    defaults: dict[str, JsonValue] = {}
    for key in sorted(file.importer_default_keys):
        if key.startswith(_TRAINING_KEY_PREFIXES) and stored_values.get(key) != current_values.get(key):
            defaults[key] = stored_values.get(key)
    return defaults


def _find_old_job_defaults(manifest: Manifest) -> dict[str, JsonValue]:
    """Return the settings that reproduce the behaviour that was the default when format 1 was written."""
    # The task (language modeling or diffusion) knows the old defaults of its own keys, such as `data.sizes`.
    model = manifest.resolved_model()
    defaults = model.task.defaults_of_format_1(manifest.job, model.sizes)
    defaults["data.file_rules"] = _FILE_RULES_OF_FORMAT_1

    optimizer = manifest.job["optimizer"]
    if optimizer["name"] not in ADAMW_OPTIMIZERS:
        # Optimizers such as Muon used to update the embeddings like any other matrix, and not by AdamW's rule.
        defaults["optimizer.separate_embeddings"] = False

    # Adafactor used to choose its own learning rate, unless the job said otherwise.
    if optimizer["name"] == "adafactor" and "relative_step" not in optimizer.get("options", {}):
        defaults["optimizer.options.relative_step"] = True
    return defaults
