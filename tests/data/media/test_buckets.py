"""What `xb check` says that the data will become, and the order that it is read in."""

import collections
import json
from pathlib import Path

import pytest
from PIL import Image

from tests.data.media.files import surveyed
from xbackend.data.media.order import BucketEpochs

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
        ["720x368", 1035, 3, 0, 1, 13],
        ["512x512", 1024, 7, 0, 1, 9],
        ["368x720", 1035, 1, 0, 1, 15],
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


@pytest.mark.parametrize("batch", [1, 4, 32])
def test_every_epoch_has_every_sample_with_its_repeats_and_every_update_one_shape(batch):
    paths = [{"path": "media"}, {"path": "media/0.png", "repeats": 3}]
    examples = surveyed(paths, sizes=["32x32", "64x32", "32x64"]).train
    epochs = BucketEpochs(examples, batch, 0, lambda example: example)
    orders = [[epochs[epoch * len(epochs) + index] for index in range(len(epochs))] for epoch in range(2)]
    assert orders[0] != orders[1]
    wanted = collections.Counter({f"number {number}": 1 + 3 * (number == 0) for number in range(11)})
    for order in orders:
        assert collections.Counter(example.caption for example in order) >= wanted
        assert len(order) < 14 + 3 * batch
        assert all(len({e.clip.shape for e in order[at : at + batch]}) == 1 for at in range(0, len(order), batch))


def test_each_resolution_uses_every_file_and_a_held_out_file_is_never_trained_on():
    found = surveyed("media", sizes=None, resolutions=[32, 64], split=[8, 3])
    train, held_out = ({example.clip.file for example in part} for part in (found.train, found.validation))
    assert (len(found.train), len(found.validation), train & held_out) == (16, 6, set())
