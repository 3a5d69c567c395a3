"""Train a small diffusion model on real clips, export it, and see how near the stock pipeline comes to them.

Parity cannot show a sign or a scale that training and its reference get wrong alike. Here xbackend only trains and
exports: the clips are decoded, the VAE is trained and the samples are drawn without it. Pyramid flow has no stock
pipeline, so `xb sample` draws its samples.
"""

import itertools
import shutil
import sys
import tempfile
from pathlib import Path

import av
import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from benchmarks.runs import Tables, make_parser, run_xb, write_job
from benchmarks.small_pipelines import CAPTION_TOKENS, FRAMES, LATENT_SIDE, PIPELINES, SIDE, PyramidFlow
from benchmarks.untyped import StockObject, diffusers

#: The trained model's error may be at most this share of the untrained model's, and of its error on another clip.
_ALLOWED_ERROR_SHARE = 0.2
_VAE_STEPS = 500
#: The VAE learns to decode latents with this share of noise, since generated latents are not exact.
_LATENT_NOISE = 0.1
_INFERENCE_STEPS = 25
_PYRAMID_STAGES = 3
#: The standard deviation that pyramid flow's fixed scales expect of the VAE's latents.
_PYRAMID_LATENT_DEVIATION = 2.5


def _decode_frames(path: Path, frames: int) -> list[Image.Image]:
    with av.open(str(path)) as container:
        decoded = itertools.islice(container.decode(video=0), frames)
        return [Image.fromarray(frame.to_ndarray(format="rgb24")) for frame in decoded]


def _read_clip(path: Path, frames: int) -> Tensor:
    """Return a video's first frames as (frames, 3, side, side), with values from -1 to 1."""
    squares = [ImageOps.fit(image, (SIDE, SIDE)) for image in _decode_frames(path, frames)]
    pixels = np.stack([np.asarray(square) for square in squares])
    return torch.from_numpy(pixels).permute(0, 3, 1, 2) / 127.5 - 1


def _train_vae(vae: StockObject, clips: Tensor, steps: int) -> None:
    """Train the VAE to reproduce `clips`, which are (clips, frames, 3, side, side), and then normalize its latents."""
    is_image_vae = clips.shape[1] == 1
    pixels = clips[:, 0] if is_image_vae else clips.transpose(1, 2)
    optimizer = torch.optim.Adam(vae.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=5e-3, total_steps=steps, pct_start=0.1)

    for _ in range(steps):
        posterior = vae.encode(pixels).latent_dist
        latents = posterior.sample()
        noise = _LATENT_NOISE * posterior.mean.std().detach() * torch.randn_like(posterior.mean)
        reconstruction = vae.decode(latents + noise).sample
        loss = (reconstruction - pixels).square().mean()

        loss.backward()
        torch.nn.utils.clip_grad_norm_(vae.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()

    _normalize_latents(vae, vae.encode(pixels).latent_dist.mean.detach())


@torch.no_grad()
def _normalize_latents(vae: StockObject, latents: Tensor) -> None:
    """Set the VAE's scale as a published VAE's is set, so that `latents` reach the transformer with variance 1."""
    if "z_dim" in vae.config:
        # Wan's VAE has a mean and a deviation for each channel.
        deviation, mean = torch.std_mean(latents, (0, 2, 3, 4))
        vae.register_to_config(latents_mean=mean.tolist(), latents_std=deviation.tolist())
    elif "scaling_factor" in vae.config:
        vae.register_to_config(scaling_factor=1 / latents.std().item())
        if vae.config.shift_factor is not None:
            vae.register_to_config(shift_factor=latents.mean().item())
    else:
        # Pyramid flow's scales are no part of a config, so the VAE's weights are changed to suit them. The encoder's
        # last layer gives the means, followed by the logarithms of the variances.
        gain = _PYRAMID_LATENT_DEVIATION / latents.std()
        channels = latents.shape[1]
        last_layer = vae.quant_conv.conv
        last_layer.weight[:channels] *= gain
        last_layer.bias[:channels] *= gain
        last_layer.bias[channels:] += 2 * gain.log()
        vae.post_quant_conv.conv.weight /= gain


def _generate_with_xb(job: Path, model: Path, prompts: list[str]) -> Tensor:
    """Return a clip for each prompt from `xb sample`, which needs a run: here one that leaves `model` unchanged."""
    run = model.with_suffix(".run")
    settings = ["--set", f"model.source={model}", "--set", "train.steps=1", "--set", "optimizer.lr=0"]
    run_xb("train", job, "--platform", "cpu", "--output", run, *settings)

    clips = []
    for prompt in prompts:
        video = run / f"{prompt}.mp4"
        run_xb("sample", run, prompt, "--platform", "cpu", "--guidance-scale", 1, "--output", video)
        clips.append(_read_clip(video, FRAMES))
    return torch.stack(clips)


def _generate_with_diffusers(model: Path, prompts: list[str], real_clips: Tensor) -> Tensor:
    """Return a clip for each prompt from the stock pipeline, in the shape and the range of `real_clips`."""
    pipeline = diffusers.DiffusionPipeline.from_pretrained(model)
    pipeline.set_progress_bar_config(disable=True)
    # HiDream's pipeline scales every size to the area of this one.
    pipeline.default_sample_size = LATENT_SIDE

    options: dict[str, object] = {
        "height": SIDE,
        "width": SIDE,
        "guidance_scale": 1.0,
        "max_sequence_length": CAPTION_TOKENS,
        "num_inference_steps": _INFERENCE_STEPS,
        "generator": torch.Generator().manual_seed(0),
        "output_type": "pt",
    }
    if real_clips.shape[1] > 1:
        options["num_frames"] = FRAMES

    clips = []
    for prompt, real_clip in zip(prompts, real_clips, strict=True):
        if "ImageToVideo" in type(pipeline).__name__:
            # A pipeline takes and returns pixels from 0 to 1.
            options["image"] = (real_clip[:1] + 1) / 2
        clips.append(pipeline(prompt=prompt, **options)[0])
    return torch.cat(clips).view(real_clips.shape) * 2 - 1


def _write_media(folder: Path, videos: list[Path], frames: int) -> None:
    """Write each video, or its first frame for an image model, with its name as its caption."""
    folder.mkdir()
    for video in videos:
        if frames > 1:
            shutil.copy(video, folder)
        else:
            (first_frame,) = _decode_frames(video, 1)
            first_frame.save(folder / f"{video.stem}.png")
        (folder / f"{video.stem}.txt").write_text(video.stem)


def _job_tables(*, frames: int, steps: int) -> Tables:
    return {
        "model": {"source": "untrained"},
        "data": {
            "path": "media",
            "cache": "cache",
            "caption_tokens": CAPTION_TOKENS,
            "sizes": f"{SIDE}x{SIDE}",
            "frames": frames,
        },
        "train": {"steps": steps, "micro_batch_size": 16},
        "optimizer": {"lr": 2e-3, "weight_decay": 0.0},
        "schedule": {"kind": "cosine", "warmup_steps": 20},
    }


def _write_contact_sheet(path: Path, rows: list[Tensor]) -> None:
    """Write an image with every second frame of each clip. Each row is (clips, frames, 3, side, side)."""
    frames = torch.stack(rows)[:, :, ::2]
    # The order becomes (rows, height, clips, frames, width, 3), and then (image height, image width, 3).
    grid = frames.permute(0, 4, 1, 2, 5, 3).flatten(2, 4).flatten(0, 1)
    pixels = ((grid + 1) * 127.5).clamp(0, 255).byte()
    Image.fromarray(pixels.numpy()).save(path)


def _mean_squared_error(clips: Tensor, real_clips: Tensor) -> float:
    return (clips - real_clips).square().mean().item()


def _train_and_evaluate(
    name: str, videos: list[Path], *, folder: Path, steps: int, vae_steps: int, sheet: Path
) -> bool:
    """Train the model called `name` on `videos` in `folder`, print its errors, and return whether it has learned."""
    torch.manual_seed(0)
    pipeline = PIPELINES[name]()
    is_pyramid_flow = isinstance(pipeline, PyramidFlow)
    frames = 1 if isinstance(pipeline.vae, diffusers.AutoencoderKL) else FRAMES
    real_clips = torch.stack([_read_clip(video, frames) for video in videos])
    prompts = [video.stem for video in videos]

    _write_media(folder / "media", videos, frames)
    _train_vae(pipeline.vae, real_clips, vae_steps)
    pipeline.save_pretrained(folder / "untrained")

    if is_pyramid_flow:
        # A sample trains only one stage of the pyramid.
        steps *= _PYRAMID_STAGES
    job = write_job(folder, _job_tables(frames=frames, steps=steps))
    run_xb("train", job, "--platform", "cpu", "--output", folder / "run")
    run_xb("export", folder / "run", folder / "trained")

    def generate(model: Path) -> Tensor:
        if is_pyramid_flow:
            return _generate_with_xb(job, model, prompts)
        return _generate_with_diffusers(model, prompts, real_clips)

    untrained_clips = generate(folder / "untrained")
    trained_clips = generate(folder / "trained")
    _write_contact_sheet(sheet, [real_clips, untrained_clips, trained_clips])

    untrained_error = _mean_squared_error(untrained_clips, real_clips)
    trained_error = _mean_squared_error(trained_clips, real_clips)
    other_clip_error = _mean_squared_error(trained_clips.roll(1, dims=0), real_clips)
    print(
        f"{name}: error {untrained_error:.4f} untrained, {trained_error:.4f} trained, "
        f"and {other_clip_error:.4f} from another clip",
        flush=True,
    )
    return trained_error <= _ALLOWED_ERROR_SHARE * min(untrained_error, other_clip_error)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("clips", type=Path, nargs="+", help="two videos or more, each captioned with its name")
    parser.add_argument("--models", nargs="+", choices=PIPELINES, default=list(PIPELINES))
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--frames", type=Path, default=Path("runs/learns"), help="for clips, untrained and trained")
    options = parser.parse_args()
    options.frames.mkdir(parents=True, exist_ok=True)
    steps = 1 if options.tiny else options.steps
    vae_steps = 2 if options.tiny else _VAE_STEPS

    results = []
    for name in options.models:
        sheet = options.frames / f"{name}.png"
        with tempfile.TemporaryDirectory() as folder:
            results.append(
                _train_and_evaluate(
                    name, options.clips, folder=Path(folder), steps=steps, vae_steps=vae_steps, sheet=sheet
                )
            )
    if not options.tiny and not all(results):
        sys.exit(1)


if __name__ == "__main__":
    main()
