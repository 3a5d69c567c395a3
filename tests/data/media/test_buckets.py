"""What `xb check` says that the data will become, and the order that it is read in."""

import collections
import json
from pathlib import Path

import pytest
from PIL import Image

from tests.data.media.files import surveyed
from xbackend.data.media.order import BucketEpochs
from xbackend.data.media.plan import prepare_media
from xbackend.errors import InputError
from xbackend.job.file import open_job
from xbackend.job.model import resolve_model
from xbackend.messages import collected_notes

JOB = '[model]\nsource = "hidream-i1"\n{}\n[data]\npath = "media"\ncache = "cache"\nresolutions = [512]\n'
JOB += "aspect_ratios = [0.5, 1.0, 2.0]\n"
PARTS = [f"{kind}{number}" for kind in ("text_encoder", "tokenizer") for number in ("", "_2", "_3", "_4")]


@pytest.fixture(autouse=True)
def _images():
    Path("media").mkdir()
    for number, size in enumerate([(30, 30)] * 7 + [(50, 20)] * 3 + [(20, 35)]):
        Image.new("RGB", size, (number, 0, 0)).save(f"media/{number}.png")
        Path(f"media/{number}.txt").write_text(f"number {number}")
    Path("job.toml").write_text(JOB.format("\n".join(f'components.{n} = "builtin:random"' for n in ("vae", *PARTS))))


def check(xb, *options):
    result = xb("check", "job.toml", "--json", *options)
    report = json.loads(result.out)
    return result.status, report["findings"], report["buckets"]


def test_no_bucket_is_dropped_however_large_the_batch(xb):
    status, findings, buckets = check(xb, "--devices", 16)
    assert (status, [finding for finding in findings if finding["severity"] != "note"]) == (0, [])
    assert [[b[key] for key in ("size", "tokens", "samples", "dropped", "updates", "repeated")] for b in buckets] == [
        ["720x368", 1035, 3, 0, 0.19, 0],
        ["512x512", 1024, 7, 0, 0.44, 0],
        ["368x720", 1035, 1, 0, 0.06, 0],
    ]
    assert "11 of 11 files are used and 0 skipped" in xb("check", "job.toml").out


def test_losing_more_than_the_allowed_share_or_everything_fails(xb):
    for number, expected in enumerate((0, 1)):
        Path(f"media/{number}.txt").unlink()
        status, findings, _ = check(xb)
        assert (status, sum("no caption" in finding["message"] for finding in findings)) == (expected, number + 1)
    assert "2 of 11 files cannot be used" in xb("train", "job.toml", "--platform", "cpu").err
    assert check(xb, "--set", "data.max_skipped=0.5")[0] == 0
    for path in Path("media").glob("*.txt"):
        path.unlink()
    status, findings, _ = check(xb, "--set", "data.max_skipped=1")
    assert (status, "gives no sample" in findings[-1]["message"]) == (1, True)
    assert "0.png: 'TOK'" in xb("check", "job.toml", "--set", "data.default_caption=TOK").out


def test_more_context_parallel_ranks_than_tokens_are_refused(xb):
    status, findings, _ = check(xb, "--set", "parallel.cp=8", "--set", "data.resolutions=32")
    assert (status, "or a bucket's 3 tokens" in str(findings)) == (1, True)


def test_another_trainers_key_is_reported_with_its_line(xb):
    Path("job.toml").write_text((text := Path("job.toml").read_text()) + "target_frames = [65]\n")
    status, (finding,), _ = check(xb)
    assert (status, finding["line"], "target_frames" in finding["message"]) == (2, text.count("\n") + 1, True)


def captions_drawn(batch, epochs, last_batch="carry"):
    """Of 14 samples in buckets of 10, 3 and 1. The first picture stands four times among them."""
    paths = [{"path": "media"}, {"path": "media/0.png", "repeats": 3}]
    examples = surveyed(paths, sizes=["32x32", "64x32", "32x64"]).train
    order = BucketEpochs(examples, lambda example: example, batch=batch, seed=0, last_batch=last_batch)
    drawn = [order[position] for position in range(epochs * len(order))]
    assert all(len({e.clip.shape for e in drawn[at : at + batch]}) == 1 for at in range(0, len(drawn), batch))
    return [example.caption for example in drawn]


ONE_EPOCH = collections.Counter({f"number {number}": 1 + 3 * (number == 0) for number in range(11)})


@pytest.mark.parametrize("batch", [1, 4, 5, 32])
def test_every_sample_comes_equally_often_however_small_its_bucket(batch):
    drawn = captions_drawn(batch, epochs=2 * batch)
    halves = [drawn[: len(drawn) // 2], drawn[len(drawn) // 2 :]]
    assert halves[0] != halves[1]
    for half in halves:
        assert collections.Counter(half) == {caption: batch * count for caption, count in ONE_EPOCH.items()}


def test_a_run_gives_a_stray_picture_no_more_than_its_share(xb):
    for number, size in enumerate([(1024, 1024)] * 16 + [(60, 60), (900, 300), (300, 900), (800, 600)]):
        Image.new("RGB", size, (number, 0, 0)).save(f"media/{number}.png")
        Path(f"media/{number}.txt").write_text(f"number {number}")
    Path("job.toml").write_text(Path("job.toml").read_text().partition("resolutions")[0])
    file = open_job("job.toml", ["train.global_batch_size=16"])
    model = resolve_model(file)
    order = prepare_media(file, model, model.sizes.diffusion).splits(file.job).train
    assert len(order) == 20
    drawn = collections.Counter(order.origin(position) for position in range(16 * 20))
    assert list(drawn.values()) == [16] * 20


def test_a_last_batch_that_is_filled_or_dropped_ends_each_epoch():
    filled = captions_drawn(4, epochs=1, last_batch="fill")
    assert len(filled) == 12 + 4 + 4
    assert collections.Counter(filled) >= ONE_EPOCH
    dropped = captions_drawn(3, epochs=1, last_batch="drop")
    assert len(dropped) == 9 + 3
    assert collections.Counter(dropped) <= ONE_EPOCH


def test_buckets_that_are_dropped_whole_are_reported(xb):
    def prepare(batch):
        file = open_job("job.toml", [f"train.global_batch_size={batch}", "data.last_batch=drop"])
        model = resolve_model(file)
        with collected_notes() as notes:
            prepare_media(file, model, model.sizes.diffusion)
        return "\n".join(notes)

    assert "warning: 4 of 11 samples" in prepare(4)
    with pytest.raises(InputError, match=r'11 of 11 samples.*Set it to "carry"'):
        prepare(8)


def test_each_resolution_uses_every_file_and_a_held_out_file_is_never_trained_on():
    found = surveyed("media", sizes=None, resolutions=[32, 64], split=[8, 3])
    train, held_out = ({example.clip.file for example in part} for part in (found.train, found.validation))
    assert (len(found.train), len(found.validation), train & held_out) == (16, 6, set())
