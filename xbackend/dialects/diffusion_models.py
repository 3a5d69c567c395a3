"""Fit an imported diffusion job to its model family: frame counts, sizes and built-in model presets."""

from collections.abc import Sequence

from xbackend.dialects.draft import JobDraft, SourcedValue, derived_value
from xbackend.job.presets import guess_preset_from_names
from xbackend.spec.diffusion import DiffusionRules, DiffusionSpec
from xbackend.spec.registry import family_spec


def get_family_rules(family: str) -> DiffusionRules:
    """Return the sizes and frame counts that a family's VAE accepts. All presets of a family share these rules."""
    spec = family_spec(family)
    first_preset = next(iter(spec.presets.values()))
    rules = spec.sizes(spec.merge(first_preset, {})).diffusion
    assert rules
    return rules


def put_frames(draft: JobDraft, frames: SourcedValue | None) -> None:
    """Set `data.frames` from one frame count or a list of them, each rounded down to one that the VAE accepts."""
    if frames is None:
        return

    asked = frames.value if isinstance(frames.value, list) else [frames.value]
    valid = [round_down_frames(draft, count, source=frames) for count in asked]
    if valid == asked:
        draft.put("data.frames", frames.with_value(valid))
    else:
        draft.put_derived("data.frames", valid, "rounded down to frame counts that the VAE accepts", source=frames)


def round_down_frames(draft: JobDraft, count: int, *, source: SourcedValue) -> int:
    """Return the largest frame count up to `count` that the VAE accepts, with a warning if that is lower.

    A VAE with a `frame_step` of 4 accepts 4n + 1 frames, so 50 becomes 49. An image model's step is None.
    """
    family = draft.get("model.family")
    if not family:
        return count

    step = get_family_rules(family).frame_step or 1
    valid = count - (count - 1) % step
    if valid != count:
        message = f"{source.origin.cause} has {count} frames, but the VAE takes {step}n + 1: using {valid}"
        draft.warn(message, source.location, fix=f"write {valid} or {valid + step}")
    return valid


def put_size(draft: JobDraft, width: SourcedValue | None, height: SourcedValue | None) -> None:
    """Set `data.sizes` to the single size WIDTHxHEIGHT, if both are known."""
    if width and height:
        draft.put("data.sizes", width.with_value([f"{width.value}x{height.value}"]))


def put_preset_for_missing_weights(draft: JobDraft, hints: Sequence[str], *, hint_source: str) -> None:
    """If the path of the weights is unknown, use a preset as `model.source`, so that the job can still be checked.

    The error for `model.source` remains. `hints` are texts that may name the model, such as the script's paths, and
    `hint_source` tells the user where they came from.
    """
    if not draft.has_error("model.source"):
        return

    spec = family_spec(draft.get("model.family"))
    assert isinstance(spec, DiffusionSpec)
    preset = guess_preset_from_names(spec, hints)
    if preset is None:
        draft.note(f"no preset of {spec.name} describes the model, so model.source stays unset")
        return

    draft.values["model.source"] = derived_value(preset, f"a stand-in, from {hint_source}")
    draft.note(f"until model.source is given, checks and rehearsals take the preset {preset}, from {hint_source}")


def put_cogvideox_image_scaling(draft: JobDraft) -> None:
    """Make the job multiply the conditioning image's latents by the VAE's scaling factor.

    CogVideoX's trainers all multiply, whereas diffusers' pipeline for CogVideoX 1.5 divides.
    """
    draft.put_default("model.config.vae.invert_scale_latents", False, "upstream scales the image's latents as a clip's")
