"""tests/devices covers a device that only torch finds, since no backend detects a simulated one."""

import pytest

from xbackend.launch import processes
from xbackend.spec.registry import backend_spec


@pytest.mark.parametrize("platform", ["cuda", "ascend"])
def test_no_worker_is_a_fork_where_a_backend_detects_its_device(monkeypatch, platform):
    choose_context = processes._context.__wrapped__
    monkeypatch.setattr(processes, "_fork_server_answers", lambda: True)
    monkeypatch.setattr(type(backend_spec(platform)), "is_present", lambda spec: True)
    assert choose_context().get_start_method() == "spawn"
