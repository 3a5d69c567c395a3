"""A baseline that trains CogVideoX under accelerate with fused AdamW, on latents and captions that are in memory."""

import inspect
import math
from pathlib import Path

import torch
from accelerate import Accelerator
from diffusers.models.embeddings import get_3d_rotary_pos_embed
from peft import LoraConfig
from torch import Tensor, nn

from benchmarks.bare.timing import MAX_GRADIENT_NORM, join_process_group, time_updates
from benchmarks.untyped import diffusers
from xbackend.job.schema import Job
from xbackend.ranks import RankInfo

#: CogVideoX 1.5's VAE shrinks each side by 8 and time by 4. Its transformer takes patches of 2 in all three.
_SPATIAL_COMPRESSION = 8
_TEMPORAL_COMPRESSION = 4
_PATCH_SIZE = 2
_TRAIN_TIMESTEPS = 1000


def _dtype_of(job: Job) -> torch.dtype:
    return torch.bfloat16 if job.train.precision == "bf16" else torch.float32


def build_model(job: Job, device: torch.device) -> nn.Module:
    """Build the stock transformer with the job's LoRA. Either mode of recompute becomes gradient checkpointing."""
    model_class = diffusers.CogVideoXTransformer3DModel
    parameters = inspect.signature(model_class).parameters
    config = {key: value for key, value in job.model.config.items() if key in parameters}
    with device:
        model = model_class(**config)

    if job.lora:
        model.requires_grad_(False).to(_dtype_of(job))
        model.add_adapter(LoraConfig(r=job.lora.rank or 0, target_modules=["to_q", "to_k", "to_v", "to_out.0"]))
        for weight in model.parameters():
            if weight.requires_grad:
                weight.data = weight.data.float()
    if job.memory.recompute != "none":
        model.enable_gradient_checkpointing()

    built: nn.Module = model
    return built


class DenoisingLoss:
    """The v-prediction loss of one fixed micro-batch of random latents and captions, at the job's size."""

    def __init__(self, job: Job, device: torch.device) -> None:
        assert job.data.sizes and job.data.frames and job.data.caption_tokens
        config = job.model.config
        samples = job.train.micro_batch_size
        dtype = _dtype_of(job)

        pixel_width, pixel_height = job.data.sizes[0].split("x")
        width = int(pixel_width) // _SPATIAL_COMPRESSION
        height = int(pixel_height) // _SPATIAL_COMPRESSION
        frame_patches = math.ceil(job.data.frames[0] / (_TEMPORAL_COMPRESSION * _PATCH_SIZE))
        frames = frame_patches * _PATCH_SIZE
        grid = (height // _PATCH_SIZE, width // _PATCH_SIZE)

        self._device = device
        self._latents = torch.randn(samples, frames, config["in_channels"], height, width, dtype=dtype)
        self._captions = torch.randn(samples, job.data.caption_tokens, config["text_embed_dim"], dtype=dtype)
        self._scheduler = diffusers.CogVideoXDDIMScheduler(prediction_type="v_prediction")
        self._rotary = get_3d_rotary_pos_embed(
            embed_dim=config["attention_head_dim"],
            crops_coords=None,
            grid_size=grid,
            temporal_size=frame_patches,
            grid_type="slice",
            max_size=grid,
            device=device,
        )

    def __call__(self, model: nn.Module) -> Tensor:
        """Add fresh noise at random timesteps, and return the model's loss."""
        latents = self._latents.to(self._device)
        captions = self._captions.to(self._device)
        timesteps = torch.randint(_TRAIN_TIMESTEPS, (len(latents),), device=self._device)
        noise = torch.randn_like(latents)

        noisy_latents = self._scheduler.add_noise(latents, noise, timesteps)
        prediction = model(noisy_latents, captions, timesteps, image_rotary_emb=self._rotary).sample
        target = self._scheduler.get_velocity(latents, noise, timesteps)
        return nn.functional.mse_loss(prediction.float(), target.float())


def run(rank_info: RankInfo, job: Job, platform: str, output: Path) -> None:
    """Train the job on one rank, and write the time of each update to the folder `output`."""
    device = join_process_group(rank_info, platform)
    accelerator = Accelerator(
        mixed_precision="bf16" if job.train.precision == "bf16" else "no",
        gradient_accumulation_steps=job.micro_batches,
        cpu=platform == "cpu",
    )
    assert accelerator.num_processes == job.world_size

    model = build_model(job, device)
    loss_of = DenoisingLoss(job, device)
    trained_weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained_weights, job.optimizer.lr, fused=True)
    model, optimizer = accelerator.prepare(model, optimizer)

    def update() -> None:
        for _ in range(job.micro_batches):
            with accelerator.accumulate(model):
                accelerator.backward(loss_of(model))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(trained_weights, MAX_GRADIENT_NORM)
                optimizer.step()
                optimizer.zero_grad()

    time_updates(update, job=job, platform=platform, device=device, output=output)
