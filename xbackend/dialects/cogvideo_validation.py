"""Import CogVideo's validation flags as the job's `[sample]` table.

CogVideo's validation generates videos from prompts, and computes no loss.
"""

from pathlib import Path

from xbackend.dialects.draft import JobDraft, SourcedValue
from xbackend.dialects.settings import Settings
from xbackend.dialects.side_files import join_path, read_lines
from xbackend.dialects.values import as_float, as_path, as_positive_int, as_text


def read_validation(flags: Settings, draft: JobDraft) -> None:
    """Set the prompts, the conditioning images and the interval of sampling, if the script enables validation."""
    prompts = flags.read("validation-prompt", as_text, optional=True)
    if prompts:
        _read_prompts_in_flags(flags, draft, prompts)
    elif flags.read_switch("do-validation"):
        _read_prompts_in_files(flags, draft)


def _read_prompts_in_flags(flags: Settings, draft: JobDraft, prompts: SourcedValue) -> None:
    """Read the diffusers-style trainer's inline prompts and images, as in `--validation_prompt a:::b`."""
    stated_separator = flags.read("validation-prompt-separator", as_text)
    separator = stated_separator.value if stated_separator else ":::"
    draft.put("sample.prompts", prompts.with_value(prompts.value.split(separator)))

    images = flags.read("validation-images", as_path, key="sample.images")
    if images:
        draft.put("sample.images", images.with_value(images.value.split(separator)))
    flags.copy_to_job("validation-epochs", "sample.every_epochs", as_float, default=50)


def _read_prompts_in_files(flags: Settings, draft: JobDraft) -> None:
    """Read the `finetune` trainer's prompts and images, which two files in `--validation_dir` list."""
    folder = flags.read("validation-dir", as_path, key="sample.prompts")

    prompts_file = join_path(folder, flags.read("validation-prompts", as_path, key="sample.prompts"))
    draft.put("sample.prompts", _read_list_file(draft, prompts_file, key="sample.prompts"))

    images_file = join_path(folder, flags.read("validation-images", as_path, key="sample.images"))
    images = _read_list_file(draft, images_file, key="sample.images")
    if images_file and images is not None:
        images_folder = Path(images_file.value).parent
        paths = [str(images_folder / name) for name in images.value]
        draft.put("sample.images", images.with_value(paths))

    if "sample.prompts" not in draft.values and not draft.is_set_by_user("sample.prompts"):
        flags.mark_no_effect("validation-steps", "the prompts are unknown")
        return

    flags.copy_to_job("validation-steps", "sample.every_steps", as_positive_int)
    sample_interval = draft.get("sample.every_steps", 0)
    checkpoint_interval = draft.get("checkpoint.every_steps", 1)
    if sample_interval % checkpoint_interval != 0:
        message = "upstream requires a multiple of --checkpointing_steps, but xbackend accepts any interval"
        draft.note(message, draft.values["sample.every_steps"].location)


def _read_list_file(draft: JobDraft, file: SourcedValue | None, *, key: str) -> SourcedValue | None:
    """Return the nonblank lines of `file`. If it is missing, record an error for the job's `key` and return None."""
    if file is None:
        return None
    lines = read_lines(draft, file.value)
    if lines is None:
        draft.add_error(key, f"{file.value} is not here, so {key} is unknown", file.location)
        return None
    return file.with_value(lines)
