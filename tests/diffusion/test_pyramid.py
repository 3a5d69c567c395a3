"""Pyramid flow is causal, trains and generates in stages, and attends without a mask."""

import collections
import dataclasses
import json
from pathlib import Path

import av
import pytest
import torch
from diffusers.models.attention_dispatch import attention_backend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from xbackend.models.pyramid_flow.spec import SPEC
from xbackend.models.pyramid_flow.stages import (
    SCHEDULE,
    build_pyramid,
    compute_stage_endpoints,
    downsample_noise,
    enter_stage,
)
from xbackend.models.pyramid_flow.vae import CausalVideoVAE

from tests.checkpoint.runs import assert_identical, train
from tests.diffusion.outputs import trained_weights
from tests.diffusion.pipelines import write_media_job
from tests.diffusion.stock import CHANNELS, WORDS, Latents, run_units
from tests.harness import load_family
from tests.jobs import column, layout, read_metrics
from tests.reference import scattered
from xbackend.diffusion.family import Generation
from xbackend.spec.diffusion import RANDOM, Shape
from xbackend.training.batches import build_micro_batches

TOY_CONFIG = SPEC.toy({}, layers=2, heads=2)


def negate_from(video, first_frame):
    """Return (batch, channels, frames, height, width) with every frame from `first_frame` on negated."""
    return torch.cat([video[:, :, :first_frame], -video[:, :, first_frame:]], dim=2)


def frames_equal(video, other):
    """Return for each frame whether two videos agree in it."""
    return list(map(torch.equal, video.unbind(2), other.unbind(2)))


@torch.no_grad()
def test_no_frame_of_the_vae_sees_a_later_one():
    torch.manual_seed(0)
    vae = CausalVideoVAE.from_config(dict(TOY_CONFIG["vae"]))
    pixels = torch.randn(1, 3, 25, 16, 16)

    # The first frame has a latent frame of its own, and then every 8 frames share one.
    posterior = vae.encode(pixels).latent_dist.parameters
    for first_changed, latents_kept in ((1, 1), (8, 1), (9, 2), (17, 3)):
        changed = vae.encode(negate_from(pixels, first_changed)).latent_dist.parameters
        assert frames_equal(changed, posterior) == [time < latents_kept for time in range(4)]

    latents = posterior[:, :16]
    decoded = vae.decode(latents).sample
    for latents_kept in (1, 2, 3):
        changed = vae.decode(negate_from(latents, latents_kept)).sample
        assert frames_equal(changed, decoded) == [time <= 8 * (latents_kept - 1) for time in range(25)]


def predictions(family, model, frames):
    """Return the model's output for the tokens of each of `frames`, which are (channels, height, width)."""
    text = {"text_encoder": torch.ones(1, 32), "text_encoder_2": torch.linspace(1, 2, WORDS * 16).view(1, WORDS, 16)}
    batch = family.inputs([frames], torch.tensor([500.0]), text)

    tokens_per_frame = [frame[0].numel() // 4 for frame in frames]
    return run_units(family, model, batch)["prediction"][0].split(tokens_per_frame)


def get_timestep(batch):
    return 1000 * batch["timesteps"].item()


def find_stage(batch):
    """Return the stage that a batch of one sample is at, which is how many stages end above its timestep."""
    return sum(get_timestep(batch) <= stage.last_timestep + 0.1 for stage in SCHEDULE)


def find_noisy_frame(batch):
    """Return the number of the frame that a batch of one sample denoises, which is the time of its last token."""
    return int(batch["position_ids"][0, -1, 0])


def test_no_frame_of_the_transformer_sees_a_later_one():
    family = load_family("pyramid_flow")
    model = scattered(family.build())
    frames = [torch.randn(CHANNELS, side, side) for side in (2, 2, 4, 8, 8)]
    before = predictions(family, model, frames)

    for changed in range(5):
        changed_frames = list(frames)
        changed_frames[changed] = -frames[changed]
        after = predictions(family, model, changed_frames)
        assert list(map(torch.equal, before, after)) == [time < changed for time in range(5)]


class OperatorLog(TorchDispatchMode):
    """Records the largest tensor that any operator makes, and the name and the mask of each attention operator."""

    def __init__(self):
        super().__init__()
        self.largest_numel = 0
        self.attentions = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = operator(*args, **kwargs)
        for output in tree_leaves(result):
            if isinstance(output, torch.Tensor):
                self.largest_numel = max(self.largest_numel, output.numel())
        if "attention" in str(operator):
            self.attentions.append((str(operator), kwargs.get("attn_mask")))
        return result


def test_attention_is_fused_has_no_mask_and_takes_memory_linear_in_the_tokens():
    family = load_family("pyramid_flow")
    model = family.build()

    def check_and_count_saved_bytes(frame_count):
        bytes_by_storage = {}

        def record(tensor):
            storage = tensor.untyped_storage()
            bytes_by_storage[storage.data_ptr()] = storage.nbytes()
            return tensor

        frames = [torch.randn(CHANNELS, 16, 16)] * frame_count
        with OperatorLog() as log, torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
            predictions(family, model, frames)[-1].sum().backward()

        assert log.attentions
        for name, mask in log.attentions:
            assert "flash" in name
            assert mask is None
        token_count = 64 * frame_count
        assert log.largest_numel < token_count**2 / 3
        return sum(bytes_by_storage.values())

    bytes_for_8_frames = check_and_count_saved_bytes(8)
    assert check_and_count_saved_bytes(32) <= 4 * bytes_for_8_frames


@pytest.mark.parametrize(("batch", "replicas"), [(1, 1), (3, 3), (8, 2)])
def test_any_batch_on_any_devices_trains_every_stage_and_frame(batch, replicas):
    family = load_family("pyramid_flow")
    values = Latents("pyramid_flow", count=1, batch=1)[0].values
    dataset = collections.defaultdict(lambda: values)
    job = layout(dp=1).with_values(train={"global_batch_size": batch}, cluster={"devices_per_node": replicas})
    steps_for_120_samples_per_rank = 120 * replicas // batch

    for rank in range(replicas):
        frames_by_stage = collections.defaultdict(list)
        for step in range(1, steps_for_120_samples_per_rank + 1):
            for micro in build_micro_batches(job, family, dataset, rank, step):
                frames_by_stage[find_stage(micro.batch)].append(find_noisy_frame(micro.batch))

        assert {stage: len(frames) for stage, frames in frames_by_stage.items()} == {0: 30, 1: 60, 2: 30}
        for frames in frames_by_stage.values():
            assert set(frames) == {0, 1, 2}


def block_statistics(latents):
    """Return the mean and the covariance of the four pixels of a 2x2 block."""
    blocks = torch.pixel_unshuffle(latents, 2)[0].flatten(1)
    return blocks.mean(1), blocks.cov()


def test_sampling_enters_each_stage_with_the_distribution_seen_in_training():
    assert (SCHEDULE[1].previous_scale, SCHEDULE[1].noise_scale) == pytest.approx((0.599880, 0.693028), abs=1e-6)
    assert (SCHEDULE[2].previous_scale, SCHEDULE[2].noise_scale) == pytest.approx((0.749625, 0.433662), abs=1e-6)

    torch.manual_seed(0)
    clean = build_pyramid(torch.full((1, 1, 1024, 1024), 2.0))
    noise = torch.randn(1, 1, 1024, 1024)
    for stage in (1, 2):
        start_in_training, _ = compute_stage_endpoints(stage, clean, noise)
        _, end_of_previous = compute_stage_endpoints(stage - 1, clean, noise)
        start_in_sampling = enter_stage(stage, end_of_previous, torch.randn_like(start_in_training))
        torch.testing.assert_close(
            block_statistics(start_in_sampling), block_statistics(start_in_training), atol=0.02, rtol=0
        )


def test_noise_keeps_its_variance_and_is_doubled_by_an_exact_halving():
    noise = torch.randn(64, 16, 46, 82, generator=torch.Generator().manual_seed(0))
    for stage in range(3):
        assert downsample_noise(stage, noise).std().item() == pytest.approx(1, abs=0.01)

    square = noise[..., :8, :8]
    torch.testing.assert_close(downsample_noise(0, square), 4 * torch.nn.functional.avg_pool2d(square, 4))


def test_diffusers_attention_backend_does_not_bypass_the_engine():
    family = load_family("pyramid_flow")
    frames = [torch.randn(CHANNELS, 4, 4)] * 2
    model = scattered(family.build())

    expected = predictions(family, model, frames)
    with attention_backend("flex"):
        torch.testing.assert_close(predictions(family, model, frames), expected)


def test_a_perfect_model_generates_its_clip_from_the_history_that_it_was_trained_on():
    family = load_family("pyramid_flow")
    sample = Latents("pyramid_flow", count=1, batch=1)[0]
    clip = sample.values["latents"][0]
    values = sample.values | {"latents": torch.stack([clip, torch.zeros_like(clip)])}

    # At a level near 0, a training batch holds the end of its stage. Twelve seeds reach every frame.
    trained_endpoints = {}
    for seed in range(12):
        for stage in range(3):
            batch = family.make_batch([dataclasses.replace(sample, values=values, level=1e-9, seed=seed, part=stage)])
            trained_endpoints[stage, find_noisy_frame(batch)] = batch["noisy"]

    def predict_perfectly(batch, shape):
        """Aim straight at the end of the stage, after checking that the history is the one that training had."""
        stage = SCHEDULE[find_stage(batch)]
        endpoint = trained_endpoints[find_stage(batch), find_noisy_frame(batch)]
        history = slice(batch["noisy_frame_slices"][0].start)
        torch.testing.assert_close(batch["noisy"][:, history], endpoint[:, history], atol=1e-4, rtol=0)

        share_left = (get_timestep(batch) - stage.last_timestep) / (stage.first_timestep - stage.last_timestep)
        return (batch["noisy"] - endpoint) / share_left

    text = {name: values[name] for name in SPEC.text_encoders}
    _, _, height, width = clip.shape
    shape = Shape(frames=17, height=8 * height, width=8 * width)
    request = Generation(shape, steps=4, guidance_scale=1.0, seed=0, prompt=text, negative=text)
    torch.testing.assert_close(family.generate(predict_perfectly, request), clip, atol=1e-3, rtol=0)


def test_a_run_has_a_loss_per_stage_samples_and_exports_the_published_layout(xb):
    _, _, *encoders_and_tokenizers = SPEC.components
    components = dict.fromkeys(["vae", *encoders_and_tokenizers], RANDOM)
    model = {"source": None, "family": "pyramid_flow", "config": dict(TOY_CONFIG), "components": components}
    evaluation = {"path": "media", "at_start": True, "noise_levels": [0.5]}
    tables = {"eval": evaluation, "data": {"frames": 9}, "train": {"steps": 4}}
    write_media_job("pyramid_flow", str, model=model, ema={}, sample={"prompts": "red", "steps": 2}, **tables)
    train(xb, "parallel.cp=2", "parallel.pp=2", devices=4)

    loss_keys = ["eval_loss", "eval_loss_stage_0", "eval_loss_stage_1", "eval_loss_stage_2"]
    last_metrics = read_metrics()[-1]
    final_losses = [last_metrics[key] for key in loss_keys]
    assert len(set(final_losses)) == 4
    assert final_losses[0] == pytest.approx(sum(final_losses[1:]) / 3)

    with av.open("run/samples/step-00000004/1.mp4") as video:
        assert [(frame.width, frame.height) for frame in video.decode(video=0)] == [(48, 48)] * 9
    assert xb("sample", "run", "red", "--platform", "cpu", "--ema", "--frames", 17).status == 0

    assert xb("export", "run", "model").status == 0
    folders = {path.name for path in Path("model").iterdir()}
    assert folders == {"diffusion_transformer_768p", "causal_video_vae", *encoders_and_tokenizers}
    config = json.loads(Path("model/diffusion_transformer_768p/config.json").read_text())
    assert config["_class_name"] == "PyramidFluxTransformer"

    # The export trains on, also under the folder's other published name, and the next export keeps that name.
    Path("model/diffusion_transformer_768p").rename("model/diffusion_transformer_384p")
    write_media_job("pyramid_flow", lambda name: "model", optimizer={"lr": 0}, export={}, **tables)
    train(xb, "train.steps=1", output="next")

    initial_losses = [column(f"initial_{key}", "next")[0] for key in loss_keys]
    assert initial_losses == pytest.approx(final_losses, rel=1e-5)
    assert_identical(trained_weights("next"), trained_weights())
    assert Path("next/exports/step-00000001/diffusion_transformer_384p").is_dir()


def test_xb_verify_matches_padded_batches_against_the_stock_model(xb):
    assert xb("init", "pyramid_flow").status == 0
    result = xb("verify", "--rehearse", "--platform", "cpu", "--set", "train.precision=fp32", "--steps", 1)
    assert result.status == 0, result.out + result.err
    assert "PASS" in result.out
