"""An imported job's captions and frames are those that its own trainer would read."""

from pathlib import Path

import numpy as np
import pytest
import torch

from tests.dialects.media import add_image, add_video, training_captions, training_examples
from tests.dialects.scripts import FLUX, OPENSORA, PIPE, pipe_job, script_job
from tests.diffusion.conftest import pipelines  # noqa: F401
from tests.diffusion.pipelines import load_pipeline, write_media_job
from tests.diffusion.stock import WORDS
from tests.diffusion.test_encoding import encode, write_job
from xbackend.diffusion.captions import embed_captions
from xbackend.job.model import resolve_model


@pytest.mark.parametrize(("setting", "captions"), [("", ["listed"]), ("skip_empty_caption = false", ["listed", ""])])
def test_beside_diffusion_pipes_captions_json_no_caption_file_is_read(setting, captions):
    add_image("a.png")
    add_image("b.png", caption="stale")
    Path("media/captions.json").write_text('{"a.png": ["listed"]}')
    file = pipe_job(FLUX, f"resolutions = [64]\n{setting}")
    assert training_captions(file) == captions


@torch.no_grad()
def test_hidreams_llama_length_leaves_t5_at_its_own(pipelines):  # noqa: F811
    config = PIPE.replace("'flux'", "'hidream'").replace("'model'", f"'{pipelines('hidream')}'")
    file = pipe_job(config.replace("[adapter]", "max_llama3_sequence_length = 7\n[adapter]"))
    model = resolve_model(file)
    family = model.family.load(model.config, "fp32")

    pipeline = load_pipeline(pipelines("hidream"))
    expected = {
        "3": pipeline._get_t5_prompt_embeds("a photo of a cat", 128),
        "4": pipeline._get_llama3_prompt_embeds("a photo of a cat", 7).permute(1, 2, 0, 3),
    }
    for number, wanted in expected.items():
        name = f"text_encoder_{number}"
        parts = {"encoder": getattr(pipeline, name), "tokenizer": getattr(pipeline, f"tokenizer_{number}")}
        found = embed_captions(["a photo of a cat"], data=file.job.data, family=family, name=name, **parts)
        torch.testing.assert_close(found, wanted)


@pytest.mark.exhaustive
def test_hidream_trains_with_a_llama_length_of_its_own_as_the_stock_model_does(xb, pipelines):  # noqa: F811
    write_media_job("hidream", pipelines, data={"llama_tokens": WORDS + 2})
    result = xb("verify", "job.toml", "--platform", "cpu", "--steps", 1)
    assert result.status == 0, result.out + result.err
    assert "PASS" in result.out
    assert xb("plan", "job.toml", "--hardware", "cpu").status == 0


@pytest.mark.parametrize("fps", [16, 30, 50, 60])
def test_opensora_takes_every_nth_frame(fps):
    add_video("a.mp4", frames=30, fps=fps)
    Path("a.csv").write_text("path,text,start_frame,end_frame\nmedia/a.mp4,a clip,2,30\n")
    file = script_job(OPENSORA, "--num_frames", "9", "--max_height", "64", "--max_width", "64")
    (example,) = training_examples(file)

    default_train_fps = 24
    stride = max(int(np.round(fps / default_train_fps)), 1)
    assert example.clip.frame_positions == np.arange(2, 30, stride)[:9].tolist()
    assert example.clip.in_seconds is False


@torch.no_grad()
def test_opensoras_captions_are_cleaned_and_not_taken_from_the_cache_of_written_ones(pipelines):  # noqa: F811
    assert script_job(OPENSORA).job.data.clean_captions
    write_job(pipelines, caption="<b>A</b> \u732b https://example.com/x CAT")
    (written,) = encode()[1]

    job_text = Path("job.toml").read_text()
    Path("job.toml").write_text(job_text.replace("[data]", "[data]\nclean_captions = true"))
    (cleaned,) = encode()[1]

    pipeline = load_pipeline(pipelines("wan"))
    expected = pipeline.encode_prompt("a cat", do_classifier_free_guidance=False, max_sequence_length=WORDS)[0]
    torch.testing.assert_close(cleaned, expected[0])
    assert not torch.equal(written, cleaned)
