"""Pieces to and from torch's distributed checkpoint format. No rank holds more than one small part at a time."""

import io
import math
import pickle
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path, PosixPath, PurePosixPath
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import metadata as md
from torch.distributed.checkpoint import planner as plans
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter, _StorageInfo
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.storage import WriteResult

from xbackend.errors import InputError
from xbackend.pieces import Piece
from xbackend.rundir.manifest import Damaged

METADATA = ".metadata"
#: Pieces are stored in parts of this size at most, since a part is copied whole to be written or read.
_PART_ELEMENTS = 1 << 22

Written = tuple[plans.SavePlan, list[WriteResult]]


def key_of(piece: Piece) -> str:
    return {"weight": "", "ema": "ema."}.get(piece.kind, f"optimizer.{piece.kind}.") + piece.name


def rank_file(rank: int) -> str:
    return f"__{rank}_0.distcp"


def _chunk(piece: Piece) -> md.ChunkStorageMetadata:
    return md.ChunkStorageMetadata(torch.Size(piece.offset), piece.view.shape)


def write_pieces(pieces: Iterable[Piece], folder: Path, rank: int) -> Written:
    """One rank's file. It takes no collective, so any thread may call it."""
    # With no copying ahead, it asks for one part at a time.
    writer, planner = FileSystemWriter(folder, per_thread_copy_ahead=0), _SavePlanner(pieces)
    own = planner.create_local_plan()
    named = writer.prepare_global_plan([*[plans.SavePlan([])] * rank, writer.prepare_local_plan(own)])[rank]
    return own, writer.write_data(named, planner).wait()


def write_metadata(written: Sequence[Written], folder: Path) -> None:
    """For what all ranks have written."""
    _, metadata = _SavePlanner(()).create_global_plan([plan for plan, _ in written])
    if holed := _first_with_holes(metadata):
        raise ValueError(f"the ranks' pieces do not cover {holed} exactly once")
    FileSystemWriter(folder).finish(metadata, [results for _, results in written])


def stored_parts(pieces: Iterable[Piece]) -> list[Piece]:
    return [part for piece in pieces if not piece.is_replica for part in piece.parts(_PART_ELEMENTS)]


class _SavePlanner(plans.SavePlanner):
    def __init__(self, pieces: Iterable[Piece]) -> None:
        self._parts = {md.MetadataIndex(key_of(part), part.offset): part for part in stored_parts(pieces)}
        self._buffer = bytearray(max((part.view.nbytes for part in self._parts.values()), default=0))

    def set_up_planner(self, state_dict: Any, storage_meta: Any = None, is_coordinator: bool = False) -> None:
        """The pieces stand in for a state dict."""

    def create_local_plan(self) -> plans.SavePlan:
        def item(index: md.MetadataIndex, part: Piece) -> plans.WriteItem:
            data = plans.TensorWriteData(
                _chunk(part), md.TensorProperties(part.view.dtype), torch.Size(part.full_shape)
            )
            return plans.WriteItem(index, plans.WriteItemType.SHARD, tensor_data=data)

        return plans.SavePlan([item(index, part) for index, part in self._parts.items()])

    def create_global_plan(self, all_plans: list[plans.SavePlan]) -> tuple[list[plans.SavePlan], md.Metadata]:
        return create_default_global_save_plan(all_plans)

    def finish_plan(self, new_plan: plans.SavePlan) -> plans.SavePlan:
        return new_plan

    def resolve_data(self, write_item: plans.WriteItem) -> Tensor:
        # torch 2.13's writer would copy each view, and keep all the copies until it has written the last.
        part = self._parts[write_item.index]
        view = part.view
        copy = torch.frombuffer(self._buffer, dtype=view.dtype, count=view.numel()).view(view.shape).copy_(view)
        # Finite gradients can still end in weights that are not. A frozen mask may well hold infinities.
        if not part.is_frozen and not all(map(math.isfinite, copy.aminmax())):
            raise ValueError(f"{key_of(part)} is not finite")
        return copy


def _first_with_holes(metadata: md.Metadata) -> str | None:
    """torch would load a tensor with holes, and leave them as they were."""
    for key, stored in metadata.state_dict_metadata.items():
        if not isinstance(stored, md.TensorStorageMetadata):
            return key
        if sum(math.prod(chunk.sizes) for chunk in stored.chunks) != math.prod(stored.size):
            return key
    return None


class _MetadataUnpickler(pickle.Unpickler):
    """`.metadata` is a pickle. It may name only the plain records that it is made of, so it can run nothing."""

    _RECORDS = (
        *(md.Metadata, md.MetadataIndex, md.StorageMeta, md.TensorStorageMetadata, md.ChunkStorageMetadata),
        *(md.TensorProperties, md._MEM_FORMAT_ENCODING, _StorageInfo, torch.Size),
    )

    def find_class(self, module: str, name: str) -> Any:
        for record in self._RECORDS:
            if (module, name) == (record.__module__, record.__name__):
                return record
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        if (module, name) == ("torch.serialization", "_get_layout"):
            return lambda _: torch.strided
        # The folder's own path, whose class has moved between Python versions.
        if module in ("pathlib", "pathlib._local") and name == PosixPath.__name__:
            return PurePosixPath
        raise pickle.UnpicklingError(f"it would call {module}.{name}")


class StoredTensors(FileSystemReader):
    """A checkpoint's tensors. Each rank reads on its own, with no collective."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._folder = folder
        try:
            self._metadata: md.Metadata = _MetadataUnpickler(io.BytesIO((folder / METADATA).read_bytes())).load()
            holed = _first_with_holes(self._metadata)
            ends = {(info.relative_path, info.offset + info.length) for info in self._metadata.storage_data.values()}
            short = [name for name, end in dict(sorted(ends)).items() if (folder / name).stat().st_size < end]
        except Exception as error:  # Unpickling raises whatever the bytes lead it to.
            raise Damaged(folder, f"{METADATA} cannot be read: {error}") from None
        if holed or short:
            raise Damaged(folder, f"a part of {holed} is missing" if holed else f"{short[0]} is cut short")

    def read_metadata(self, *args: Any, **kwargs: Any) -> md.Metadata:
        return self._metadata

    def fill(self, pieces: Iterable[Piece]) -> None:
        planner = _LoadPlanner(self._folder, self._metadata, pieces)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "torch.distributed is disabled")
                load({}, storage_reader=self, planner=planner, no_dist=True)
        except CheckpointException as error:
            ((cause, _),) = error.failures.values()
            raise Damaged(self._folder, f"a tensor cannot be read ({str(cause).partition('.')[0]})") from None


class _LoadPlanner(plans.LoadPlanner):
    def __init__(self, folder: Path, metadata: md.Metadata, pieces: Iterable[Piece]) -> None:
        self._views: dict[md.MetadataIndex, Tensor] = {}
        self._items: list[plans.ReadItem] = []
        for piece in pieces:
            key = key_of(piece)
            stored = metadata.state_dict_metadata.get(key)
            if not isinstance(stored, md.TensorStorageMetadata) or tuple(stored.size) != piece.full_shape:
                raise InputError(f"{folder} holds another model: it has no {key} of the shape {piece.full_shape}.")
            self._views[md.MetadataIndex(key, piece.offset)] = piece.view
            self._items += create_read_items_for_chunk_list(key, stored, [_chunk(piece)])

    def set_up_planner(self, *args: Any, **kwargs: Any) -> None:
        """The pieces stand in for a state dict."""

    def create_local_plan(self) -> plans.LoadPlan:
        return plans.LoadPlan(self._items)

    def create_global_plan(self, global_plan: list[plans.LoadPlan]) -> list[plans.LoadPlan]:
        return global_plan

    def finish_plan(self, central_plan: plans.LoadPlan) -> plans.LoadPlan:
        return central_plan

    def load_bytes(self, read_item: plans.ReadItem, value: io.BytesIO) -> None:
        raise AssertionError("only tensors are asked for")

    def resolve_tensor(self, read_item: plans.ReadItem) -> Tensor:
        spans = zip(read_item.dest_offsets, read_item.lengths, strict=True)
        return self._views[read_item.dest_index][tuple(slice(start, start + size) for start, size in spans)]

    def commit_tensor(self, read_item: plans.ReadItem, tensor: Tensor) -> None:
        """It was written in place."""
