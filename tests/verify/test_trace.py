"""Writing a trace's file and reading it back."""

import errno
import json
import math
import shutil
from pathlib import Path

import pytest

from tests.sources.folders import edit_json
from tests.verify.command import FIXTURES
from xbackend.errors import InputError
from xbackend.verify.trace import RoundingErrors, read_trace, write_trace

RECORDED = FIXTURES / "v2/trace.json"


def test_a_trace_is_written_under_the_keys_of_the_released_format():
    write_trace(Path("trace.json"), read_trace(RECORDED))

    released = json.loads(RECORDED.read_text())
    written = json.loads(Path("trace.json").read_text())
    assert {key: written[key] for key in released} == released


def test_rounding_errors_that_are_not_finite_are_read_back():
    trace = read_trace(RECORDED)
    trace.rounding_errors = RoundingErrors(total_gradient=math.inf, activations={"block": math.nan})
    write_trace(Path("trace.json"), trace)

    rounding = read_trace(Path("trace.json")).rounding_errors
    assert rounding.total_gradient == math.inf
    assert math.isnan(rounding.activations["block"])


@pytest.mark.parametrize(
    ("version", "advice"), [(3, "Upgrade it"), ("2", "damaged"), (0, "damaged"), (True, "damaged")]
)
def test_only_a_newer_format_gets_the_advice_to_upgrade(version, advice):
    shutil.copyfile(RECORDED, "trace.json")
    edit_json("trace.json", trace_version=version)
    with pytest.raises(InputError, match=advice):
        read_trace(Path("trace.json"))


def test_a_failed_write_leaves_no_partial_trace(monkeypatch):
    def fill_the_disk(path, text, **options):
        path.write_bytes(text[:100].encode())
        raise OSError(errno.ENOSPC, "No space left on device")

    Path("traces").mkdir()
    monkeypatch.setattr(Path, "write_text", fill_the_disk)
    with pytest.raises(InputError, match="No space left"):
        write_trace(Path("traces/trace.json"), read_trace(RECORDED))
    assert list(Path("traces").iterdir()) == []


def test_a_trace_with_fewer_gradient_norms_than_losses_is_bad_input(xb):
    trace = read_trace(RECORDED)
    trace.losses.append(1.0)
    write_trace(Path("damaged.json"), trace)

    result = xb("compare", "damaged.json", "damaged.json")

    assert result.status == 2
    assert "do not hold the same updates" in result.err


def test_traces_with_activations_of_different_widths_are_bad_input(xb):
    trace = read_trace(RECORDED)
    trace.losses[0] *= 2
    block = trace.layers[1]
    block.activation_mean_squares = block.activation_mean_squares[:-1]
    write_trace(Path("damaged.json"), trace)

    result = xb("compare", RECORDED, "damaged.json")

    assert result.status == 2
    assert "do not hold the same updates" in result.err
