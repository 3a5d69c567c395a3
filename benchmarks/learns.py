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
from typing import Any

import av
import diffusers
import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from benchmarks.runs import command_line, write_job, xb
from benchmarks.small_pipelines import CAPTION_TOKENS, FRAMES, PIPELINES, SIDE, PyramidFlow

#: The trained model's error must be at most this share of the untrained one's.
_TARGET = 0.2
_VAE_STEPS = 500


def _images(path: Path, frames: int) -> list[Image.Image]:
    with av.open(str(path)) as container:
        decoded = itertools.islice(container.decode(video=0), frames)
        return [Image.fromarray(frame.to_ndarray(format="rgb24")) for frame in decoded]


def _read(path: Path, frames: int) -> Tensor:
    """(frames, 3, side, side), from -1 to 1."""
    fitted = np.stack([np.asarray(ImageOps.fit(image, (SIDE, SIDE))) for image in _images(path, frames)])
    return torch.from_numpy(fitted).permute(0, 3, 1, 2) / 127.5 - 1


def _train_vae(vae: Any, clips: Tensor, steps: int) -> None:
    """Until it draws these clips. Its scale is then set as a published VAE's is, for latents of variance 1."""
    pixels = clips[:, 0] if clips.shape[1] == 1 else clips.transpose(1, 2)
    optimizer = torch.optim.Adam(vae.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=steps, pct_start=0.1)
    for _ in range(steps):
        posterior = vae.encode(pixels).latent_dist
        blurred = posterior.sample() + 0.1 * posterior.mean.std().detach() * torch.randn_like(posterior.mean)
        (vae.decode(blurred).sample - pixels).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(vae.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    _set_scale(vae, vae.encode(pixels).latent_dist.mean.detach())


@torch.no_grad()
def _set_scale(vae: Any, latents: Tensor) -> None:
    if "z_dim" in vae.config:
        deviation, mean = torch.std_mean(latents, (0, 2, 3, 4))
        vae.register_to_config(latents_mean=mean.tolist(), latents_std=deviation.tolist())
    elif "scaling_factor" in vae.config:
        shift = {"shift_factor": latents.mean().item()} if vae.config.shift_factor is not None else {}
        vae.register_to_config(scaling_factor=1 / latents.std().item(), **shift)
    else:
        # Pyramid flow's scales are no part of a config, so the latents are brought to them.
        gain, channels, last = 2.5 / latents.std(), latents.shape[1], vae.quant_conv.conv
        last.weight[:channels] *= gain
        last.bias[:channels] *= gain
        last.bias[channels:] += 2 * gain.log()
        vae.post_quant_conv.conv.weight /= gain


def _sample(job: Path, folder: Path, prompts: list[str]) -> Tensor:
    """Through a run that leaves the model in `folder` as it is."""
    run, unchanged = folder.with_suffix(".run"), (f"model.source={folder}", "train.steps=1", "optimizer.lr=0")
    xb("train", job, "--platform", "cpu", "--output", run, *(word for text in unchanged for word in ("--set", text)))
    for prompt in prompts:
        xb("sample", run, prompt, "--platform", "cpu", "--guidance-scale", 1, "--output", run / f"{prompt}.mp4")
    return torch.stack([_read(run / f"{prompt}.mp4", FRAMES) for prompt in prompts])


def _generate(folder: Path, prompts: list[str], clips: Tensor) -> Tensor:
    pipeline: Any = diffusers.DiffusionPipeline.from_pretrained(folder)
    pipeline.set_progress_bar_config(disable=True)
    pipeline.default_sample_size = SIDE // 8  # HiDream's scales every size to this area.
    options: dict[str, object] = {
        "height": SIDE,
        "width": SIDE,
        "guidance_scale": 1.0,
        "max_sequence_length": CAPTION_TOKENS,
    }
    options |= {"output_type": "pt"}
    options |= {"num_frames": FRAMES} if clips.shape[1] > 1 else {}
    generator, made = torch.Generator().manual_seed(0), []
    for prompt, clip in zip(prompts, clips, strict=True):
        first = {"image": (clip[:1] + 1) / 2} if "ImageToVideo" in type(pipeline).__name__ else {}
        made.append(pipeline(prompt=prompt, num_inference_steps=25, generator=generator, **first, **options)[0])
    return torch.cat(made).view(clips.shape) * 2 - 1


def _measure(name: str, files: list[Path], folder: Path, steps: int, vae_steps: int, sheet: Path) -> bool:
    torch.manual_seed(0)
    pipeline = PIPELINES[name]()
    frames = 1 if isinstance(pipeline.vae, diffusers.AutoencoderKL) else FRAMES
    clips, prompts = torch.stack([_read(file, frames) for file in files]), [file.stem for file in files]
    (folder / "media").mkdir()
    for file in files:
        if frames > 1:
            shutil.copy(file, folder / "media")
        else:
            _images(file, 1)[0].save(folder / "media" / f"{file.stem}.png")
        (folder / "media" / f"{file.stem}.txt").write_text(file.stem)
    _train_vae(pipeline.vae, clips, vae_steps)
    pipeline.save_pretrained(folder / "untrained")
    steps *= 3 if isinstance(pipeline, PyramidFlow) else 1  # A sample trains one of its three stages.
    job = {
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
    xb("train", write_job(folder, job), "--platform", "cpu", "--output", folder / "run")
    xb("export", folder / "run", folder / "trained")
    rows = [clips] + [
        _sample(folder / "job.toml", model, prompts)
        if isinstance(pipeline, PyramidFlow)
        else _generate(model, prompts, clips)
        for model in (folder / "untrained", folder / "trained")
    ]
    before, after, other = ((row - clips).square().mean().item() for row in (*rows[1:], rows[2].roll(1, 0)))
    print(f"{name}: error {before:.4f} untrained, {after:.4f} trained, and {other:.4f} from another clip", flush=True)
    grid = torch.stack(rows)[:, :, ::2].permute(0, 4, 1, 2, 5, 3).flatten(2, 4).flatten(0, 1)
    Image.fromarray(grid.add(1).mul(127.5).clamp(0, 255).byte().numpy()).save(sheet)
    return after <= _TARGET * min(before, other)


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("clips", type=Path, nargs="+", help="two videos or more, each captioned with its name")
    parser.add_argument("--models", nargs="+", choices=PIPELINES, default=list(PIPELINES))
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--frames", type=Path, default=Path("runs/learns"), help="for clips, untrained and trained")
    options = parser.parse_args()
    options.frames.mkdir(parents=True, exist_ok=True)
    steps, vae_steps = (1, 2) if options.tiny else (options.steps, _VAE_STEPS)
    passed = True
    for name in options.models:
        with tempfile.TemporaryDirectory() as folder:
            passed &= _measure(name, options.clips, Path(folder), steps, vae_steps, options.frames / f"{name}.png")
    sys.exit(not (passed or options.tiny))


if __name__ == "__main__":
    main()
