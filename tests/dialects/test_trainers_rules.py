"""An imported job trains what its own trainer would, whatever xbackend's defaults are."""

import inspect
import json
from pathlib import Path

import numpy as np
import pytest
import pytorch_optimizer
import torch
from PIL import Image

from tests.commands import load_job
from tests.data.media.files import write_video
from tests.dialects.scripts import COGVIDEO, OPENSORA, PADDLE, PIPE, as_lines, imported
from tests.diffusion.pipelines import stock_pipeline
from tests.harness import load_family
from tests.jobs import column
from xbackend.data.media.survey import survey
from xbackend.dialects.diffusion_models import family_rules
from xbackend.dialects.opening import implied_keys, import_with
from xbackend.engines.optimizers.library import optimizer_class
from xbackend.job.lora import resolve_lora
from xbackend.modeling.lora import LoraFamily
from xbackend.training.schedule import learning_rate, with_decay_in_steps

WAN = PIPE.replace("'flux'", "'wan'").replace("diffusers_path = 'model'", "ckpt_path = 'wan2.1-t2v-1.3b'")
FLUX = PIPE.replace("'model'", "'flux.1-dev'")
OLD_COGVIDEO = """python train_cogvideox_lora.py --pretrained_model_name_or_path cogvideox-2b \\
    --instance_data_root media --video_column videos.txt --caption_column prompts.txt \\
    --height 48 --width 48 --max_num_frames 17 "$@"
"""
MINDSPEED = "torchrun pretrain_sora.py --micro-batch-size 1 --lr 1e-5 --mm-model model.json --mm-data data.json"


def add_image(name, width=64, height=64, caption="a photo"):
    path = Path("media", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (width, height), "red").save(path)
    if caption is not None:
        path.with_suffix(".txt").write_text(caption)


def add_video(name, frames, fps):
    path = Path("media", name)
    path.parent.mkdir(exist_ok=True)
    write_video(path, np.zeros((frames, 32, 32, 3), np.uint8), fps=fps)
    path.with_suffix(".txt").write_text("a clip")


def pipe_job(config, dataset="resolutions = [64]", folder="media", overrides=()):
    Path("run.toml").write_text(config)
    Path("dataset.toml").write_text(f"{dataset}\n[[directory]]\npath = '{folder}'\n")
    return load_job("run.toml", list(overrides))


def examples(file):
    rules = family_rules(file.job.model.family)
    found = survey(file, rules)
    assert found.problem(file.job, rules) is None
    return found.train


def buckets(file):
    """Each sample's file, width, height and frames."""
    return sorted((Path(example.clip.file).name, *example.clip.shape[::-1]) for example in examples(file))


def test_a_size_bucket_keeps_its_own_length():
    add_image("photo.png")
    add_video("clip.mp4", frames=20, fps=16)
    file = pipe_job(WAN, "size_buckets = [[1024, 1024, 1], [256, 256, 17]]")
    assert buckets(file) == [("clip.mp4", 256, 256, 17), ("photo.png", 1024, 1024, 1)]


def test_size_buckets_are_rounded_to_what_the_model_takes():
    add_video("clip.mp4", frames=20, fps=16)
    assert buckets(pipe_job(WAN, "size_buckets = [[250, 140, 16]]")) == [("clip.mp4", 256, 144, 13)]


def test_only_a_directorys_top_level_is_read_and_its_name_repeats_nothing():
    add_image("10_cat/kept.png")
    add_image("10_cat/rejected/blurred.png")
    assert buckets(pipe_job(FLUX, folder="media/10_cat")) == [("kept.png", 64, 64, 1)]


def test_images_have_a_bucket_whatever_the_frame_buckets():
    add_image("photo.png")
    add_video("clip.mp4", frames=20, fps=16)
    file = pipe_job(WAN, "resolutions = [64]\nframe_buckets = [17]")
    assert buckets(file) == [("clip.mp4", 64, 64, 17), ("photo.png", 64, 64, 1)]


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
    assert buckets(pipe_job(FLUX, "resolutions = [512]")) == [("small_portrait.png", 512, 512, 1)]


@pytest.mark.parametrize(
    ("setting", "captions"), [("", ["ohwx a photo"]), ("skip_empty_caption = false", ["ohwx a photo", "ohwx "])]
)
def test_a_file_with_no_caption_is_skipped_or_has_the_prefix_alone(setting, captions):
    add_image("a.png")
    add_image("b.png", caption=None)
    file = pipe_job(FLUX, f"resolutions = [64]\ncaption_prefix = 'ohwx '\n{setting}")
    assert [example.caption for example in examples(file)] == captions


def test_an_empty_caption_file_is_a_caption_and_a_manifest_is_not_read():
    add_image("a.png", caption="")
    Path("media/metadata.csv").write_text("file_name,text\nother.png,another\n")
    file = pipe_job(FLUX, "resolutions = [64]\ncaption_prefix = 'ohwx'")
    assert [example.caption for example in examples(file)] == ["ohwx"]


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
    expected = {
        name
        for prefix, block in model.named_modules()
        if type(block).__name__ in blocks
        for name, layer in block.named_modules(prefix=prefix)
        if isinstance(layer, torch.nn.Linear)
    }
    settings = resolve_lora(pipe_job(PIPE.replace("'flux'", f"'{family}'")))
    assert set(LoraFamily(base, settings).targets) == expected


def test_wan_takes_flux_shift_the_posteriors_mean_and_whole_frames(xb):
    add_image("photo.png")
    job = pipe_job(WAN.replace("[adapter]", "flux_shift = true\n[adapter]")).job
    assert "resolution_shift has no effect" not in as_lines(json.loads(xb("check", "run.toml", "--json").out))
    assert job.diffusion.resolution_shift
    assert (job.diffusion.posterior, job.prepare.vae_tiling, job.data.fps) == ("mean", False, 16)


@pytest.mark.parametrize("kind", ["linear", "cosine"])
def test_diffusion_pipes_rate_decays_over_its_epochs_even_if_max_steps_ends_the_run(kind):
    job = pipe_job(f"epochs = 10\nlr_scheduler = '{kind}'\n{PIPE}").job
    schedule = with_decay_in_steps(job.schedule, steps_per_epoch=4, steps=20)
    stock = torch.optim.lr_scheduler
    optimizer = torch.optim.SGD([torch.zeros(1)], 1e-3)
    if kind == "linear":
        decay = stock.LinearLR(optimizer, 1.0, 0.0, total_iters=40)
    else:
        decay = stock.CosineAnnealingLR(optimizer, 40, eta_min=1e-6)
    scheduler = stock.SequentialLR(optimizer, [stock.LinearLR(optimizer, 1 / 5, total_iters=5), decay], [5])
    for step in range(1, 21):
        assert learning_rate(schedule, 1e-3, step, 20) == pytest.approx(optimizer.param_groups[0]["lr"], rel=1e-9)
        optimizer.step()
        scheduler.step()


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
    own = inspect.signature(getattr(pytorch_optimizer, name, None) or optimizer_class(name)).parameters
    assert (job.optimizer.lr, job.optimizer.weight_decay) == (own["lr"].default, own["weight_decay"].default)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("rank = 4", "rank = 4\ndtype = 'float32'", {"train.master_weights": True}),
        ("rank = 4", "rank = 4\ninit_from_existing = 'old'", {"lora.adapter": "old", "lora.targets": None}),
        ("max_steps", "force_constant_lr = 1e-5\nmax_steps", {"optimizer.lr": 1e-5, "schedule.warmup_steps": None}),
        ("[adapter]", "min_t = 0\nmax_t = 1\n[adapter]", {"data.caption_tokens": 512}),
        ("max_steps", "eval_datasets = []\nresume_from_checkpoint = true\nmax_steps", {}),
        ("[adapter]", "min_t = 0.875\n[adapter]", {"unsettled.model_min_t": True}),
        ("lr = 1e-3", "lr = 1e-3\ngradient_release = true", {"unsettled.optimizer_gradient_release": True}),
        ("'adamw_optimi'", "'AdamW8bitKahan'\nstabilize = false", {"optimizer.options.stabilize": None}),
        ("'adamw_optimi'", "'Ranger'", {"unsettled.optimizer.weight_decay": True}),
    ],
)
def test_diffusion_pipes_other_keys(xb, old, new, expected):
    pipe_job(PIPE, "resolutions = [64]\nshuffle_tags = false\ncache_shuffle_num = 0")
    job = imported(xb, PIPE.replace(old, new), name="run.toml")[0]
    unsettled = {key: True for key in job if key.startswith("unsettled")}
    assert {key: job.get(key) for key in expected} | unsettled == expected


def test_diffusion_pipes_intervals_in_examples_and_its_evaluations_quantiles(xb):
    head = "save_every_n_examples = 100\neval_datasets = [{name = 'a', config = 'dataset.toml'}]\n"
    pipe_job(head + PIPE.replace("[adapter]", "shift = 3\n[adapter]"))
    job = imported(xb, "deepspeed --num_gpus=4 train.py --deepspeed --config run.toml")[0]
    levels = torch.distributions.Normal(0, 1).icdf(torch.arange(1, 10) / 10).sigmoid()
    assert job["export.every_steps"] == 25
    assert job["eval.noise_levels"] == pytest.approx((3 * levels / (1 + 2 * levels)).tolist(), abs=1e-5)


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


def script_job(text, *arguments):
    Path("run.sh").write_text(text)
    return load_job("run.sh", [], None, None, list(arguments))


def write_lists(*videos):
    Path("media/videos.txt").write_text("\n".join(videos))
    Path("media/prompts.txt").write_text("a clip\n" * len(videos))


def test_cogvideo_spreads_a_videos_own_frames_whatever_its_rate():
    add_video("a.mp4", frames=20, fps=60)
    write_lists("a.mp4")
    file = script_job(COGVIDEO)
    (example,) = examples(file)
    assert (example.clip.moments, example.clip.in_seconds) == (list(range(0, 18, 2)), False)
    assert file.job.prepare.vae_tiling is True


def test_cogvideos_older_trainer_has_its_own_defaults_and_cuts_short_clips():
    add_video("a.mp4", frames=12, fps=30)
    write_lists("a.mp4")
    file = script_job(OLD_COGVIDEO, "--skip_frames_start", "2")
    assert examples(file)[0].clip.moments == list(range(2, 11))
    assert (file.job.train.micro_batch_size, file.job.prepare.vae_tiling) == (4, False)
    assert optimizer_class(file.job.optimizer.name) is torch.optim.Adam


def test_cogvideos_image_is_scaled_as_its_trainers_scale_it():
    newer = script_job(COGVIDEO, "--model_type", "i2v").job
    older = script_job(OLD_COGVIDEO.replace("_lora.py", "_image_to_video_lora.py")).job
    assert newer.model.config == older.model.config == {"vae": {"invert_scale_latents": False}}
    assert (newer.diffusion.image_dropout, newer.data.fit) == (0, "stretch")
    assert (older.diffusion.image_dropout, older.data.fit) == (0.05, "crop")


def mindspeed_job(dataset=None, **model):
    clips = {"num_frames": 9, "max_height": 48, "max_width": 48, "train_fps": 8, "skip_frame_num": 3}
    clips |= {"video_processor_type": "CogVideoXProcessor", "train_pipeline": {"video": [], "image": []}}
    own = {"basic_parameters": {"data_path": "data.jsonl", "data_folder": "media"}, "preprocess_parameters": clips}
    loader = {"sampler_type": "SequentialSampler", "shuffle": True}
    Path("data.json").write_text(json.dumps({"dataset_param": own | (dataset or {}), "dataloader_param": loader}))
    predictor = {"model_id": "satdit", "patch_size": [2, 2, 2], "from_pretrained": None, "dropout": 0.0}
    Path("model.json").write_text(json.dumps({"task": "i2v", "predictor": predictor, **model}))
    return script_job(MINDSPEED)


def test_mindspeed_mm_keeps_its_order_skips_frames_and_spreads_short_clips():
    add_video("short.mp4", frames=24, fps=30)
    Path("data.jsonl").write_text('{"file": "short.mp4", "captions": "a clip"}')
    file = mindspeed_job(ae={"i2v_processor": {"noised_image_input": False}})
    job = file.job
    assert list(job.unsettled) == ["model.source"]
    assert (job.data.shuffle, job.prepare.vae_tiling) == (False, False)
    assert (job.diffusion.image_dropout, job.diffusion.image_noise_draws) == (0.05, 0)
    assert examples(file)[0].clip.moments == list(range(3, 21, 2))


def test_what_mindspeed_mm_would_do_to_captions_is_unsettled():
    file = mindspeed_job({"use_text_processer": True}, text_encoder={"use_attention_mask": True})
    assert {"enable_text_preprocessing", "text_encoder_use_attention_mask"} <= file.job.unsettled.keys()


def test_a_trainers_rules_are_told_from_what_its_file_or_an_option_states():
    pipe_job(PIPE)
    overrides = ["data.subfolders=true"]
    (draft,) = import_with(Path("run.toml"), (), overrides).drafts
    implied = implied_keys(draft, overrides, {})
    assert {"lora.targets", "prepare.vae_tiling", "data.aspect_ratios"} <= implied
    assert not implied & {"data.subfolders", "lora.rank", "optimizer.lr", "train.steps", "train.micro_batch_size"}


def test_opensora_always_tiles(xb):
    job, _, _ = imported(xb, OPENSORA)
    assert (job["prepare.vae_tiling"], job["data.fps"]) == (True, 24)


def test_paddle_blends_the_top_levels_token_files_equally():
    Path("data/old").mkdir(parents=True)
    for name in ("data/a.idx", "data/b.idx", "data/old/c.idx"):
        Path(name).touch()
    assert [(entry.path, entry.weight) for entry in script_job(PADDLE).job.data.path] == [("data/a", 1), ("data/b", 1)]
