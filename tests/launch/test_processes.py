"""Choosing between forked and newly started workers.

tests/devices covers a device that only torch finds, since no backend detects a simulated one.
"""

import pytest

from xbackend.launch import processes
from xbackend.spec.registry import backend_spec

ACCELERATORS = ["cuda", "ascend"]


@pytest.fixture
def start_method(monkeypatch):
    """Return a function that makes the choice anew, for a command that asks for forks where torch has no device."""
    monkeypatch.setattr(processes, "_preloaded_modules", ["json"])
    monkeypatch.setattr(processes, "_can_fork_from_server", lambda: True)
    for platform in ACCELERATORS:
        monkeypatch.setattr(type(backend_spec(platform)), "is_present", lambda spec: False)
    return lambda: processes._multiprocessing_context.__wrapped__().get_start_method()


def test_workers_are_forks_where_there_is_no_device(start_method):
    assert start_method() == "forkserver"


@pytest.mark.parametrize("platform", ACCELERATORS)
def test_no_worker_is_a_fork_where_a_backend_detects_its_device(monkeypatch, start_method, platform):
    monkeypatch.setattr(type(backend_spec(platform)), "is_present", lambda spec: True)
    assert start_method() == "spawn"


def test_workers_start_afresh_where_a_backend_fails_to_look_for_its_device(monkeypatch, start_method):
    monkeypatch.setattr(type(backend_spec("ascend")), "is_present", lambda spec: 1 / 0)
    assert start_method() == "spawn"
