"""Images and videos in `media/`, and the samples that an imported job makes of them."""

from pathlib import Path

import numpy as np
from PIL import Image

from tests.data.media.files import write_video
from xbackend.data.media.survey import survey
from xbackend.dialects.diffusion_models import get_family_rules


def add_image(name, *, width=64, height=64, caption="a photo"):
    """Write an image, with a caption file unless `caption` is None."""
    path = Path("media", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (width, height), "red").save(path)
    if caption is not None:
        path.with_suffix(".txt").write_text(caption)


def add_video(name, *, frames, fps):
    """Write a black video with a caption file."""
    path = Path("media", name)
    path.parent.mkdir(exist_ok=True)
    write_video(path, np.zeros((frames, 32, 32, 3), np.uint8), fps=fps)
    path.with_suffix(".txt").write_text("a clip")


def training_examples(file):
    """Return the samples that a job file would train on. Its data must have no problem."""
    rules = get_family_rules(file.job.model.family)
    found = survey(file, rules)
    assert found.find_problem(file.job, rules) is None
    return found.train


def training_captions(file):
    return [example.caption for example in training_examples(file)]
