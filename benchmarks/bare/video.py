"""CogVideoX under accelerate, on latents and captions that are in memory, with fused AdamW."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from diffusers import CogVideoXDDIMScheduler, CogVideoXTransformer3DModel
from diffusers.models.embeddings import get_3d_rotary_pos_embed
from peft import LoraConfig
from torch import Tensor

from benchmarks.bare.timing import join, time_updates
from xbackend.job.schema import Job
from xbackend.ranks import RankInfo


def model_and_loss(job: Job, device: torch.device) -> tuple[Any, Callable[[Any], Tensor]]:
    """Recompute of either kind is diffusers' gradient checkpointing."""
    stock: Any = CogVideoXTransformer3DModel
    dtype = torch.bfloat16 if job.train.precision == "bf16" else torch.float32
    with device:
        model = stock(**{k: v for k, v in job.model.config.items() if k in inspect.signature(stock).parameters})
    if job.lora:
        model.requires_grad_(False).to(dtype)
        model.add_adapter(LoraConfig(r=job.lora.rank or 0, target_modules=["to_q", "to_k", "to_v", "to_out.0"]))
        for weight in (weight for weight in model.parameters() if weight.requires_grad):
            weight.data = weight.data.float()
    if job.memory.recompute != "none":
        model.enable_gradient_checkpointing()
    config, count = model.config, job.train.micro_batch_size
    width, height = (int(side) // 8 for side in (job.data.sizes or [""])[0].split("x"))
    frames, grid = ((job.data.frames or [0])[0] + 7) // 8 * 2, (height // 2, width // 2)
    latents = torch.randn(count, frames, config.in_channels, height, width, dtype=dtype)
    captions = torch.randn(count, job.data.caption_tokens or 0, config.text_embed_dim, dtype=dtype)
    rotary = get_3d_rotary_pos_embed(
        config.attention_head_dim, None, grid, frames // 2, grid_type="slice", max_size=grid, device=device
    )
    scheduler: Any = CogVideoXDDIMScheduler(prediction_type="v_prediction")

    def loss(wrapped: Any) -> Tensor:
        clean, timesteps = latents.to(device), torch.randint(1000, (count,), device=device)
        noise = torch.randn_like(clean)
        noisy = scheduler.add_noise(clean, noise, timesteps)
        output = wrapped(noisy, captions.to(device), timesteps, image_rotary_emb=rotary).sample
        return torch.nn.functional.mse_loss(output.float(), scheduler.get_velocity(clean, noise, timesteps).float())

    return model, loss


def run(rank_info: RankInfo, job: Job, platform: str, output: Path) -> None:
    device, precision = join(rank_info, platform), "bf16" if job.train.precision == "bf16" else "no"
    accelerator = Accelerator(
        mixed_precision=precision, gradient_accumulation_steps=job.micro_batches, cpu=platform == "cpu"
    )
    assert accelerator.num_processes == job.world_size
    model, loss = model_and_loss(job, device)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(trained, job.optimizer.lr, fused=True))

    def update() -> None:
        for _ in range(job.micro_batches):
            with accelerator.accumulate(model):
                accelerator.backward(loss(model))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(trained, 1.0)
                optimizer.step()
                optimizer.zero_grad()

    time_updates(job, platform, output, device, update)
