"""What all ranks check together before they train."""

from pathlib import Path

from xbackend.errors import InputError
from xbackend.launch.workers import run_workers
from xbackend.spec.intents import Intents
from xbackend.spec.registry import backend_spec
from xbackend.training.agreement import require_shared_folder


def read_refusal(rank_info, folder):
    with backend_spec("cpu").load(Intents(timeout_seconds=30)) as backend:
        backend.start(rank_info)
        try:
            require_shared_folder(folder, backend)
        except InputError as error:
            return str(error)
        return None


def test_every_rank_learns_that_the_first_cannot_write():
    folder = Path("missing").absolute()
    refusals = run_workers(2, f"{__name__}:read_refusal", folder, timeout=60)
    assert refusals == 2 * [f"cannot write to {folder}: No such file or directory. Use another --output."]
