"""Recognising this machine's devices from what the vendors' tools print."""

import os
from pathlib import Path

import pytest

from xbackend.hardware.table import detect_hardware
from xbackend.job.schema import Job
from xbackend.spec.registry import backend_spec

NVIDIA_SMI = """
case $1 in
  *name) printf '%s\\n' 'NVIDIA A100-SXM4-80GB' 'NVIDIA H100 80GB HBM3' \\
    'NVIDIA H100 80GB HBM3' 'NVIDIA H100 80GB HBM3' ;;
  *uuid) printf '%s\\n' GPU-0a1 GPU-1b2 GPU-2c3 GPU-3d4 ;;
esac
"""
#: An A3 has two dies per NPU, each with a row of its own and a second row of figures.
NPU_SMI_A3 = """
if [ "$2" = -t ]; then
  printf '\\t%s\\n' 'NPU ID                         : 0' 'Chip Name                      : Ascend910'
  printf '\\t%s\\n' 'NPU Name                       : 9392'
  exit
fi
for npu in 0 0 1 1; do
  echo "| $npu     Ascend910           | OK            | 163.1       36                0    / 0             |"
  echo "| 0     0                   | 0000:9D:00.0  | 0           0    / 0          2910 / 65536         |"
done
"""


def fake_vendor_tool(monkeypatch, platform, *, tool, script):
    """Put a shell script on PATH in place of the vendor's `tool`, and return the spec of a platform that is present."""
    Path(tool).write_text(f"#!/bin/sh{script}")
    Path(tool).chmod(0o755)
    os.environ["PATH"] = f"{Path.cwd()}:{os.environ['PATH']}"
    spec = backend_spec(platform)
    monkeypatch.setattr(type(spec), "is_present", lambda self: True)
    return spec


def detect_name_and_count(spec, **tables):
    """Return the name of the row that is found for a job with `tables` and its number of devices, or None."""
    row = detect_hardware(spec, Job.model_validate(tables))
    if row is None:
        return None
    return row.name, row.devices_per_node


@pytest.mark.parametrize(
    ("listed", "expected"),
    [
        ("0", ("a100-80gb", 1)),
        ("2, 3", ("h100-80gb", 2)),
        ("1,-1,2", ("h100-80gb", 1)),
        ("GPU-3d,GPU-1b2", ("h100-80gb", 2)),
        ("MIG-5e6", None),
        ("7", None),
    ],
)
def test_only_the_gpus_that_the_shell_leaves_visible_count(monkeypatch, listed, expected):
    os.environ["CUDA_VISIBLE_DEVICES"] = listed
    spec = fake_vendor_tool(monkeypatch, "cuda", tool="nvidia-smi", script=NVIDIA_SMI)
    assert detect_name_and_count(spec) == expected


def test_the_jobs_visible_devices_override_the_environment(monkeypatch):
    os.environ["CUDA_VISIBLE_DEVICES"] = "0"
    spec = fake_vendor_tool(monkeypatch, "cuda", tool="nvidia-smi", script=NVIDIA_SMI)
    assert detect_name_and_count(spec, backend={"visible_devices": [1, 2, 3]}) == ("h100-80gb", 3)
    assert detect_name_and_count(spec, env={"CUDA_VISIBLE_DEVICES": "2,3"}) == ("h100-80gb", 2)


@pytest.mark.parametrize(
    ("device_name", "expected"), [("NVIDIA H200 NVL", ("h200-141gb", 1)), ("NVIDIA GH200 480GB", None)]
)
def test_a_gh200_is_not_detected_as_an_h200(monkeypatch, device_name, expected):
    os.environ["CUDA_VISIBLE_DEVICES"] = "0"
    script = f"\ncase $1 in\n  *name) echo '{device_name}' ;;\n  *uuid) echo GPU-0a1 ;;\nesac\n"
    spec = fake_vendor_tool(monkeypatch, "cuda", tool="nvidia-smi", script=script)
    assert detect_name_and_count(spec) == expected


def test_an_atlas_a3_is_recognised(monkeypatch):
    spec = fake_vendor_tool(monkeypatch, "ascend", tool="npu-smi", script=NPU_SMI_A3)
    assert detect_name_and_count(spec) == ("ascend-910c", 4)
    os.environ["ASCEND_RT_VISIBLE_DEVICES"] = "2,3"
    assert detect_name_and_count(spec) == ("ascend-910c", 2)
