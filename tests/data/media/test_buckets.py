"""Tests the buckets that `xb check` reports, and the order in which examples are drawn."""

import collections
import json
import operator
from pathlib import Path
from typing import NamedTuple

import pytest
from PIL import Image

from tests.data.media.files import (
    random_components,
    survey_of,
)
from xbackend.data.media.order import BucketedTrainingDataset
from xbackend.data.media.plan import prepare_media
from xbackend.errors import InputError
from xbackend.job.file import open_job
from xbackend.job.model import resolve_model
from xbackend.messages import collected_notes

COMPONENTS = random_components(
    "vae",
    "text_encoder",
    "text_encoder_2",
    "text_encoder_3",
    "text_encoder_4",
    "tokenizer",
    "tokenizer_2",
    "tokenizer_3",
    "tokenizer_4",
)
JOB_WITHOUT_SIZES = f'[model]\nsource = "hidream-i1"\n{COMPONENTS}\n[data]\npath = "media"\ncache = "cache"\n'
JOB = JOB_WITHOUT_SIZES + "resolutions = [512]\naspect_ratios = [0.5, 1.0, 2.0]\n"

#: How often an epoch of `draw_captions` has each caption.
ONE_EPOCH = collections.Counter({f"number {number}": 1 for number in range(11)} | {"number 0": 4})


@pytest.fixture(autouse=True)
def _job_with_11_images():
    write_images([(30, 30)] * 7 + [(50, 20)] * 3 + [(20, 35)])
    Path("job.toml").write_text(JOB)


def write_images(sizes):
    """Write media/0.png, media/1.png and so on, with the captions "number 0", "number 1" and so on."""
    Path("media").mkdir(exist_ok=True)
    for number, size in enumerate(sizes):
        Image.new("RGB", size, (number, 0, 0)).save(f"media/{number}.png")
        Path(f"media/{number}.txt").write_text(f"number {number}")


class CheckResult(NamedTuple):
    status: int
    findings: list[dict]
    buckets: list[dict]


def run_check(xb, *options):
    result = xb("check", "job.toml", "--json", *options)
    report = json.loads(result.out)
    return CheckResult(result.status, report["findings"], report["buckets"])


def test_no_bucket_is_dropped_however_large_the_batch(xb):
    check = run_check(xb, "--devices", 16)
    assert check.status == 0
    assert [finding for finding in check.findings if finding["severity"] != "note"] == []

    figures = operator.itemgetter("size", "tokens", "samples", "dropped", "updates", "repeated")
    assert [figures(bucket) for bucket in check.buckets] == [
        ("720x368", 1035, 3, 0, 0.19, 0),
        ("512x512", 1024, 7, 0, 0.44, 0),
        ("368x720", 1035, 1, 0, 0.06, 0),
    ]
    assert "11 of 11 files are used and 0 skipped" in xb("check", "job.toml").out


def count_missing_captions(check):
    return sum("no caption" in finding["message"] for finding in check.findings)


def test_losing_more_than_the_allowed_share_or_everything_fails(xb):
    Path("media/0.txt").unlink()
    check = run_check(xb)
    assert check.status == 0
    assert count_missing_captions(check) == 1

    Path("media/1.txt").unlink()
    check = run_check(xb)
    assert check.status == 1
    assert count_missing_captions(check) == 2
    assert "2 of 11 files cannot be used" in xb("train", "job.toml", "--platform", "cpu").err
    assert run_check(xb, "--set", "data.max_skipped=0.5").status == 0

    for path in Path("media").glob("*.txt"):
        path.unlink()
    check = run_check(xb, "--set", "data.max_skipped=1")
    assert check.status == 1
    errors = [finding["message"] for finding in check.findings if finding["severity"] == "error"]
    assert "gives no sample" in errors[-1]
    assert "0.png: 'TOK'" in xb("check", "job.toml", "--set", "data.default_caption=TOK").out


def test_more_context_parallel_ranks_than_tokens_are_refused(xb):
    check = run_check(xb, "--set", "parallel.cp=8", "--set", "data.resolutions=32")
    assert check.status == 1
    assert "or a bucket's 3 tokens" in str(check.findings)


def test_another_trainers_key_is_reported_with_its_line(xb):
    Path("job.toml").write_text(JOB + "target_frames = [65]\n")
    check = run_check(xb)
    assert check.status == 2

    (finding,) = check.findings
    assert finding["line"] == JOB.count("\n") + 1
    assert "target_frames" in finding["message"]


def draw_captions(batch, epochs, last_batch="carry"):
    """Return the captions that a run draws from 14 samples in buckets of 10, 3 and 1, of which four are 0.png."""
    paths = [{"path": "media"}, {"path": "media/0.png", "repeats": 3}]
    examples = survey_of(paths, sizes=["32x32", "64x32", "32x64"]).train
    order = BucketedTrainingDataset(examples, load=lambda example: example, batch=batch, seed=0, last_batch=last_batch)
    drawn = [order[position] for position in range(epochs * len(order))]

    for start in range(0, len(drawn), batch):
        shapes_in_batch = {example.clip.shape for example in drawn[start : start + batch]}
        assert len(shapes_in_batch) == 1
    return [example.caption for example in drawn]


@pytest.mark.parametrize("batch", [1, 4, 5, 32])
def test_every_sample_comes_equally_often_however_small_its_bucket(batch):
    drawn = draw_captions(batch, epochs=2 * batch)
    first_half = drawn[: len(drawn) // 2]
    second_half = drawn[len(drawn) // 2 :]
    assert first_half != second_half

    expected = {caption: batch * count for caption, count in ONE_EPOCH.items()}
    assert collections.Counter(first_half) == expected
    assert collections.Counter(second_half) == expected


def test_a_picture_alone_in_its_bucket_is_not_oversampled():
    write_images([(1024, 1024)] * 16 + [(60, 60), (900, 300), (300, 900), (800, 600)])
    Path("job.toml").write_text(JOB_WITHOUT_SIZES)
    file = open_job("job.toml", ["train.global_batch_size=16"])
    model = resolve_model(file)

    order = prepare_media(file, model, model.sizes.diffusion).splits(file.job).train
    assert len(order) == 20
    drawn = collections.Counter(order.origin(position) for position in range(16 * 20))
    assert list(drawn.values()) == [16] * 20


def test_a_last_batch_that_is_filled_or_dropped_ends_each_epoch():
    filled = draw_captions(4, epochs=1, last_batch="fill")
    assert len(filled) == 12 + 4 + 4
    assert collections.Counter(filled) >= ONE_EPOCH
    dropped = draw_captions(3, epochs=1, last_batch="drop")
    assert len(dropped) == 9 + 3
    assert collections.Counter(dropped) <= ONE_EPOCH


def test_buckets_that_are_dropped_whole_are_reported():
    def collect_preparation_notes(batch):
        file = open_job("job.toml", [f"train.global_batch_size={batch}", "data.last_batch=drop"])
        model = resolve_model(file)
        with collected_notes() as notes:
            prepare_media(file, model, model.sizes.diffusion)
        return "\n".join(notes)

    assert "warning: 4 of 11 samples" in collect_preparation_notes(4)
    with pytest.raises(InputError, match=r'11 of 11 samples.*Set it to "carry"'):
        collect_preparation_notes(8)


def test_each_resolution_uses_every_file_and_a_held_out_file_is_never_trained_on():
    result = survey_of("media", sizes=None, resolutions=[32, 64], split=[8, 3])
    assert len(result.train) == 16
    assert len(result.validation) == 6

    trained = {example.clip.file for example in result.train}
    assert trained.isdisjoint(example.clip.file for example in result.validation)
