"""Pieces survive a checkpoint's files, one small part at a time, and reading those files runs no code."""

import os
import pickle
from pathlib import Path

import pytest
import torch

from xbackend.checkpoint import tensors
from xbackend.checkpoint.tensors import StoredTensors, write_metadata, write_pieces
from xbackend.errors import InputError
from xbackend.pieces import Piece

FOLDER = Path("saved")
MATRIX = torch.arange(600.0).view(20, 30)


class MakesFolderWhenUnpickled:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def save(piece):
    """Write a checkpoint's tensors into FOLDER, as a single rank that holds only `piece`."""
    written = write_pieces([piece], FOLDER, rank=0)
    write_metadata([written], FOLDER)


def save_matrix():
    save(Piece.unsharded("w", MATRIX))


def load_matrix():
    matrix = torch.zeros_like(MATRIX)
    StoredTensors(FOLDER).fill([Piece.unsharded("w", matrix)])
    return matrix


def test_pickled_code_in_the_metadata_is_not_run():
    save_matrix()
    (FOLDER / ".metadata").write_bytes(pickle.dumps(MakesFolderWhenUnpickled()))

    with pytest.raises(InputError, match=r"would call posix\.mkdir"):
        StoredTensors(FOLDER)
    assert not Path("ran").exists()


def test_pickled_code_in_a_tensor_is_not_run():
    save_matrix()
    torch.save(MakesFolderWhenUnpickled(), "payload")
    payload = Path("payload").read_bytes()
    (FOLDER / "__0_0.distcp").write_bytes(payload)

    # The index must give the payload's length, or the file would be refused as cut short.
    metadata = pickle.loads((FOLDER / ".metadata").read_bytes())
    (location,) = metadata.storage_data.values()
    location.length = len(payload)
    (FOLDER / ".metadata").write_bytes(pickle.dumps(metadata))

    with pytest.raises(InputError, match="Weights only"):
        load_matrix()
    assert not Path("ran").exists()


def test_a_hole_is_refused():
    three_of_four = Piece("w", "weight", full_shape=(4,), offset=(0,), view=torch.ones(3))
    with pytest.raises(ValueError, match="do not cover w"):
        save(three_of_four)


def test_a_large_piece_goes_in_parts_of_which_one_is_held_at_a_time(monkeypatch):
    copies = []
    resolve_data = tensors._SavePlanner.resolve_data

    def record_copy(planner, item):
        copy = resolve_data(planner, item)
        copies.append(copy)
        return copy

    monkeypatch.setattr(tensors, "_PART_ELEMENTS", 100)
    monkeypatch.setattr(tensors._SavePlanner, "resolve_data", record_copy)
    save_matrix()

    # Three rows of 30 fit into a part, and the last part has the remaining two.
    stored_elements = [copy.untyped_storage().nbytes() // MATRIX.itemsize for copy in copies]
    assert stored_elements == [90, 90, 90, 90, 90, 90, 60]
    addresses = {copy.data_ptr() for copy in copies}
    assert len(addresses) == 1
    assert torch.equal(load_matrix(), MATRIX)
