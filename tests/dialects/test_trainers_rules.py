"""An imported job trains what its own trainer would, whatever xbackend's defaults are."""

import inspect
import json
from pathlib import Path

import pytest
import pytorch_optimizer
import torch

from tests.dialects.media import add_image, add_video, training_captions, training_examples
from tests.dialects.scripts import (
    COGVIDEO,
    FLUX,
    OPENSORA,
    PADDLE,
    PIPE,
    WAN,
    check_findings,
    import_text,
    megatron_with,
    pipe_job,
    script_job,
)
from tests.diffusion.pipelines import stock_pipeline
from tests.harness import load_family
from tests.jobs import column
from xbackend.dialects.opening import find_implied_keys, import_with_overrides
from xbackend.engines.optimizers.library import find_optimizer_class
from xbackend.job.lora import resolve_lora
from xbackend.modeling.lora import LoraFamily

OLD_COGVIDEO = """python train_cogvideox_lora.py --pretrained_model_name_or_path cogvideox-2b \\
    --instance_data_root media --video_column videos.txt --caption_column prompts.txt \\
    --height 48 --width 48 --max_num_frames 17 "$@"
"""
MINDSPEED = "torchrun pretrain_sora.py --micro-batch-size 1 --lr 1e-5 --mm-model model.json --mm-data data.json"


def list_sample_shapes(file):
    """Return each sample as its file's name, its width, its height and its frames."""
    shapes = []
    for example in training_examples(file):
        frames, height, width = example.clip.shape
        shapes.append((Path(example.clip.file).name, width, height, frames))
    return sorted(shapes)


def test_a_size_bucket_keeps_its_own_length():
    add_image("photo.png")
    add_video("clip.mp4", frames=20, fps=16)
    file = pipe_job(WAN, "size_buckets = [[1024, 1024, 1], [256, 256, 17]]")
    assert list_sample_shapes(file) == [("clip.mp4", 256, 256, 17), ("photo.png", 1024, 1024, 1)]


def test_size_buckets_are_rounded_to_what_the_model_takes():
    add_video("clip.mp4", frames=20, fps=16)
    assert list_sample_shapes(pipe_job(WAN, "size_buckets = [[250, 140, 16]]")) == [("clip.mp4", 256, 144, 13)]


def test_only_a_directorys_top_level_is_read_and_its_name_repeats_nothing():
    add_image("10_cat/kept.png")
    add_image("10_cat/rejected/blurred.png")
    assert list_sample_shapes(pipe_job(FLUX, folder="media/10_cat")) == [("kept.png", 64, 64, 1)]


def test_images_have_a_bucket_whatever_the_frame_buckets():
    add_image("photo.png")
    add_video("clip.mp4", frames=20, fps=16)
    file = pipe_job(WAN, "resolutions = [64]\nframe_buckets = [17]")
    assert list_sample_shapes(file) == [("clip.mp4", 64, 64, 17), ("photo.png", 64, 64, 1)]


@pytest.mark.parametrize(
    "dataset", ["resolutions = [64]\nframe_buckets = [1, 33]", "size_buckets = [[64, 64, 1], [32, 32, 33]]"]
)
def test_a_model_of_images_ignores_the_buckets_for_videos(xb, dataset):
    add_image("photo.png")
    pipe_job(FLUX, dataset)
    report = json.loads(xb("check", "run.toml", "--json").out)
    assert [(bucket["size"], bucket["samples"]) for bucket in report["buckets"]] == [("64x64", 1)]


def test_without_aspect_buckets_every_picture_is_a_square_of_the_resolution():
    add_image("small_portrait.png", width=32, height=64)
    assert list_sample_shapes(pipe_job(FLUX, "resolutions = [512]")) == [("small_portrait.png", 512, 512, 1)]


@pytest.mark.parametrize(
    ("setting", "captions"), [("", ["ohwx a photo"]), ("skip_empty_caption = false", ["ohwx a photo", "ohwx "])]
)
def test_a_file_with_no_caption_is_skipped_or_has_the_prefix_alone(setting, captions):
    add_image("a.png")
    add_image("b.png", caption=None)
    file = pipe_job(FLUX, f"resolutions = [64]\ncaption_prefix = 'ohwx '\n{setting}")
    assert training_captions(file) == captions


def test_an_empty_caption_file_is_a_caption_and_a_manifest_is_not_read():
    add_image("a.png", caption="")
    Path("media/metadata.csv").write_text("file_name,text\nother.png,another\n")
    file = pipe_job(FLUX, "resolutions = [64]\ncaption_prefix = 'ohwx'")
    assert training_captions(file) == ["ohwx"]


@pytest.mark.parametrize(
    ("family", "blocks"),
    [
        ("flux", ("FluxTransformerBlock", "FluxSingleTransformerBlock")),
        ("wan", ("WanTransformerBlock",)),
        ("hidream", ("HiDreamImageTransformerBlock", "HiDreamImageSingleTransformerBlock")),
    ],
)
def test_a_lora_is_on_every_linear_layer_of_the_blocks(family, blocks):
    base = load_family(family)
    with torch.device("meta"):
        model = base.build()

    expected = set()
    for prefix, block in model.named_modules():
        if type(block).__name__ in blocks:
            layers = block.named_modules(prefix=prefix)
            expected |= {name for name, layer in layers if isinstance(layer, torch.nn.Linear)}

    file = pipe_job(PIPE.replace("'flux'", f"'{family}'"))
    settings = resolve_lora(file)
    assert set(LoraFamily(base, settings).targets) == expected


def test_wan_takes_flux_shift_the_posteriors_mean_and_whole_frames(xb):
    add_image("photo.png")
    job = pipe_job(WAN.replace("[adapter]", "flux_shift = true\n[adapter]")).job
    assert "resolution_shift has no effect" not in check_findings(xb, "run.toml")
    assert job.diffusion.resolution_shift
    assert job.diffusion.posterior == "mean"
    assert job.prepare.vae_tiling is False
    assert job.data.fps == 16


@pytest.mark.parametrize(
    "name",
    [
        "adamw",
        "adamw8bit",
        "sgd",
        "AdaFactor",
        "AdEMAMix",
        "ADOPT",
        "CAME",
        "DAdaptAdam",
        "Lion",
        "Prodigy",
        "ScheduleFreeAdamW",
        "ScheduleFreeRAdam",
        "SOAP",
    ],
)
def test_an_optimizer_has_its_own_rate_and_decay_where_the_config_states_none(name):
    job = pipe_job(PIPE.replace("'adamw_optimi'\nlr = 1e-3", f"'{name}'")).job

    stock_class = getattr(pytorch_optimizer, name, None) or find_optimizer_class(name)
    parameters = inspect.signature(stock_class).parameters
    assert job.optimizer.lr == parameters["lr"].default
    assert job.optimizer.weight_decay == parameters["weight_decay"].default


def import_changed_pipe(xb, old, new):
    """Import diffusion-pipe's config with one replacement, beside a dataset file whose extras are turned off."""
    pipe_job(PIPE, "resolutions = [64]\nshuffle_tags = false\ncache_shuffle_num = 0")
    return import_text(xb, PIPE.replace(old, new), name="run.toml")


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("rank = 4", "rank = 4\ndtype = 'float32'", {"train.master_weights": True}),
        ("rank = 4", "rank = 4\ninit_from_existing = 'old'", {"lora.adapter": "old", "lora.targets": None}),
        ("max_steps", "force_constant_lr = 1e-5\nmax_steps", {"optimizer.lr": 1e-5, "schedule.warmup_steps": None}),
        ("[adapter]", "min_t = 0\nmax_t = 1\n[adapter]", {"data.caption_tokens": 512}),
        ("max_steps", "eval_datasets = []\nresume_from_checkpoint = true\nmax_steps", {}),
        ("'adamw_optimi'", "'AdamW8bitKahan'\nstabilize = false", {"optimizer.options.stabilize": None}),
    ],
)
def test_other_diffusion_pipe_keys_are_mapped_or_have_no_effect(xb, old, new, expected):
    imported = import_changed_pipe(xb, old, new)
    imported.assert_has(expected)
    assert imported.unsettled == []


@pytest.mark.parametrize(
    ("old", "new", "unsettled"),
    [
        ("[adapter]", "min_t = 0.875\n[adapter]", "model_min_t"),
        ("lr = 1e-3", "lr = 1e-3\ngradient_release = true", "optimizer_gradient_release"),
        ("'adamw_optimi'", "'Ranger'", "optimizer.weight_decay"),
    ],
)
def test_diffusion_pipes_keys_that_cannot_be_followed_are_unsettled(xb, old, new, unsettled):
    assert import_changed_pipe(xb, old, new).unsettled == [unsettled]


def test_diffusion_pipes_intervals_in_examples_and_its_evaluations_quantiles(xb):
    head = "save_every_n_examples = 100\neval_datasets = [{name = 'a', config = 'dataset.toml'}]\n"
    pipe_job(head + PIPE.replace("[adapter]", "shift = 3\n[adapter]"))
    job = import_text(xb, "deepspeed --num_gpus=4 train.py --deepspeed --config run.toml").job
    assert job["export.every_steps"] == 25

    deciles = torch.arange(1, 10) / 10
    levels = torch.distributions.Normal(0, 1).icdf(deciles).sigmoid()
    shifted = 3 * levels / (1 + 2 * levels)
    assert job["eval.noise_levels"] == pytest.approx(shifted.tolist(), abs=1e-5)


@pytest.mark.exhaustive
def test_an_imported_flux_lora_trains_at_its_trainers_rates_and_diffusers_loads_all_its_layers(xb):
    pipeline = stock_pipeline("flux")
    pipeline.save_pretrained("model")
    add_image("a.png")
    add_image("b.png", caption="another")
    config = PIPE.replace("max_steps = 20\nwarmup_steps = 5", "max_steps = 3\nepochs = 5\nlr_scheduler = 'linear'")
    pipe_job(config, "resolutions = [32]")

    result = xb("train", "run.toml", "--platform", "cpu", "--output", "run", "--set", "data.caption_tokens=5")
    assert result.status == 0, result.err
    assert column("lr") == pytest.approx([1e-3, 0.9e-3, 0.8e-3])

    assert xb("export", "run", "adapter").status == 0
    pipeline.load_lora_weights("adapter")
    block = pipeline.transformer.transformer_blocks[0]
    assert all(layer.lora_B["default_0"].weight.any() for layer in (block.norm1.linear, block.attn.to_q))


def write_lists(*videos):
    """Write CogVideo's lists of videos and of their prompts."""
    Path("media/videos.txt").write_text("\n".join(videos))
    Path("media/prompts.txt").write_text("a clip\n" * len(videos))


def test_cogvideo_spreads_a_videos_own_frames_whatever_its_rate():
    add_video("a.mp4", frames=20, fps=60)
    write_lists("a.mp4")
    file = script_job(COGVIDEO)
    (example,) = training_examples(file)
    assert example.clip.frame_positions == list(range(0, 18, 2))
    assert example.clip.in_seconds is False
    assert file.job.prepare.vae_tiling is True


def test_cogvideos_older_trainer_has_its_own_defaults_and_cuts_short_clips():
    add_video("a.mp4", frames=12, fps=30)
    write_lists("a.mp4")
    file = script_job(OLD_COGVIDEO, "--skip_frames_start", "2")
    assert training_examples(file)[0].clip.frame_positions == list(range(2, 11))
    assert file.job.train.micro_batch_size == 4
    assert file.job.prepare.vae_tiling is False
    assert find_optimizer_class(file.job.optimizer.name) is torch.optim.Adam


def test_cogvideos_image_is_scaled_as_its_trainers_scale_it():
    newer = script_job(COGVIDEO, "--model_type", "i2v").job
    older = script_job(OLD_COGVIDEO.replace("_lora.py", "_image_to_video_lora.py")).job
    assert newer.model.config == older.model.config == {"vae": {"invert_scale_latents": False}}
    assert newer.diffusion.image_dropout == 0
    assert newer.data.fit == "stretch"
    assert older.diffusion.image_dropout == 0.05
    assert older.data.fit == "crop"


def load_mindspeed_job(dataset_keys=None, **model_keys):
    """Load MindSpeed-MM's launch of CogVideoX, with further keys in its data file and its model file."""
    dataset = {
        "basic_parameters": {"data_path": "data.jsonl", "data_folder": "media"},
        "preprocess_parameters": {
            "num_frames": 9,
            "max_height": 48,
            "max_width": 48,
            "train_fps": 8,
            "skip_frame_num": 3,
            "video_processor_type": "CogVideoXProcessor",
            "train_pipeline": {"video": [], "image": []},
        },
    }
    dataset.update(dataset_keys or {})
    loader = {"sampler_type": "SequentialSampler", "shuffle": True}
    Path("data.json").write_text(json.dumps({"dataset_param": dataset, "dataloader_param": loader}))

    predictor = {"model_id": "satdit", "patch_size": [2, 2, 2], "from_pretrained": None, "dropout": 0.0}
    Path("model.json").write_text(json.dumps({"task": "i2v", "predictor": predictor, **model_keys}))
    return script_job(MINDSPEED)


def test_mindspeed_mm_keeps_its_order_skips_frames_and_spreads_short_clips():
    add_video("short.mp4", frames=24, fps=30)
    Path("data.jsonl").write_text('{"file": "short.mp4", "captions": "a clip"}')
    file = load_mindspeed_job(ae={"i2v_processor": {"noised_image_input": False}})
    job = file.job
    assert list(job.unsettled) == ["model.source"]
    assert job.data.shuffle is False
    assert job.prepare.vae_tiling is False
    assert job.diffusion.image_dropout == 0.05
    assert job.diffusion.image_noise_draws == 0
    assert training_examples(file)[0].clip.frame_positions == list(range(3, 21, 2))


def test_what_mindspeed_mm_would_do_to_captions_is_unsettled():
    file = load_mindspeed_job({"use_text_processer": True}, text_encoder={"use_attention_mask": True})
    assert {"enable_text_preprocessing", "text_encoder_use_attention_mask"} <= file.job.unsettled.keys()


def test_implied_keys_exclude_values_from_the_config_and_the_options():
    pipe_job(PIPE)
    overrides = ["data.subfolders=true"]
    (draft,) = import_with_overrides(Path("run.toml"), (), overrides).drafts
    implied = find_implied_keys(draft, overrides, {})
    assert {"lora.targets", "prepare.vae_tiling", "data.aspect_ratios"} <= implied
    assert not implied & {"data.subfolders", "lora.rank", "optimizer.lr", "train.steps", "train.micro_batch_size"}


def test_opensora_always_tiles(xb):
    import_text(xb, OPENSORA).assert_has({"prepare.vae_tiling": True, "data.fps": 24})


def test_paddle_blends_the_top_levels_token_files_equally():
    Path("data/old").mkdir(parents=True)
    for name in ("data/a.idx", "data/b.idx", "data/old/c.idx"):
        Path(name).touch()

    blend = script_job(PADDLE).job.data.path
    assert [(entry.path, entry.weight) for entry in blend] == [("data/a", 1), ("data/b", 1)]


@pytest.mark.parametrize(("layers", "mode", "recomputed_layers"), [(0, "none", None), (1, "full", 1)])
def test_megatrons_block_method_recomputes_only_the_stated_layers(xb, layers, mode, recomputed_layers):
    script = megatron_with(f"--recompute-granularity full --recompute-method block --recompute-num-layers {layers}")
    import_text(xb, script).assert_has({"memory.recompute": mode, "memory.recompute_layers": recomputed_layers})
