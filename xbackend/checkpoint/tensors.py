"""Writing and reading pieces in torch's distributed checkpoint format.

A piece is one rank's rectangular share of a tensor. Each rank writes its pieces into a file of its own, and
`.metadata` is the index of them all. Pieces are cut into small parts, and no rank copies more than one at a time.
"""

import io
import math
import pickle
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path, PosixPath, PurePosixPath

import torch
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    StorageMeta,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import (
    LoadPlan,
    LoadPlanner,
    ReadItem,
    SavePlan,
    SavePlanner,
    TensorWriteData,
    WriteItem,
    WriteItemType,
)
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.storage import WriteResult

from xbackend.errors import InputError
from xbackend.libraries.torch_compat import checkpoint_metadata_classes
from xbackend.pieces import Piece
from xbackend.rundir.manifest import DamagedCheckpointError

METADATA = ".metadata"
#: The maximum elements in one stored part. This bounds the memory for the copy that writing or reading a part makes.
_PART_ELEMENTS = 1 << 22


@dataclass(frozen=True)
class WrittenPieces:
    """One rank's record of the file that it wrote, from which rank 0 builds `.metadata`."""

    #: Which parts of which tensors the rank's file holds.
    plan: SavePlan
    #: Where in the file each part lies.
    results: list[WriteResult]


def rank_file(rank: int) -> str:
    """Return the name that torch gives the file of a rank's tensors."""
    return f"__{rank}_0.distcp"


def split_into_parts(pieces: Iterable[Piece]) -> list[Piece]:
    """Cut pieces into the parts in which they are stored. A replica is left out, since its owner stores it."""
    parts: list[Piece] = []
    for piece in pieces:
        if not piece.is_replica:
            parts.extend(piece.split_rows(_PART_ELEMENTS))
    return parts


def write_pieces(pieces: Iterable[Piece], folder: Path, rank: int) -> WrittenPieces:
    """Write one rank's file. No collective is used, so any thread may call this."""
    # With no copying ahead, the writer asks for one part at a time.
    writer = FileSystemWriter(folder, per_thread_copy_ahead=0)
    planner = _SavePlanner(pieces)
    plan = planner.create_local_plan()

    # torch names a plan's file by its position among the plans of all ranks, so empty plans stand for the lower ranks.
    plans = [SavePlan([]) for _ in range(rank)]
    plans.append(writer.prepare_local_plan(plan))
    plan_with_file_name = writer.prepare_global_plan(plans)[rank]

    results = writer.write_data(plan_with_file_name, planner).wait()
    return WrittenPieces(plan=plan, results=results)


def write_metadata(written_by_rank: Sequence[WrittenPieces], folder: Path) -> None:
    """Write the index of what all ranks have written. Raises ValueError if that does not add up to full tensors."""
    _, metadata = create_default_global_save_plan([written.plan for written in written_by_rank])
    incomplete = _find_incomplete_tensor(metadata)
    if incomplete:
        raise ValueError(f"the ranks' pieces do not cover {incomplete} exactly once")
    FileSystemWriter(folder).finish(metadata, [written.results for written in written_by_rank])


def _stored_key(piece: Piece) -> str:
    """Return the piece's key in the checkpoint: `NAME`, `ema.NAME`, or for a moment `optimizer.exp_avg.NAME`."""
    if piece.kind == "weight":
        return piece.name
    if piece.kind == "ema":
        return f"ema.{piece.name}"
    return f"optimizer.{piece.kind}.{piece.name}"


def _to_chunk_metadata(piece: Piece) -> ChunkStorageMetadata:
    """Return torch's record of where the piece lies in its tensor."""
    return ChunkStorageMetadata(offsets=torch.Size(piece.offset), sizes=piece.view.shape)


def _find_incomplete_tensor(metadata: Metadata) -> str | None:
    """Return the key of an entry that is not a tensor, or whose chunks do not add up to its size.

    torch would load a tensor with holes, and leave whatever was in memory there.
    """
    for key, stored in metadata.state_dict_metadata.items():
        if not isinstance(stored, TensorStorageMetadata):
            return key
        stored_elements = sum(math.prod(chunk.sizes) for chunk in stored.chunks)
        if stored_elements != math.prod(stored.size):
            return key
    return None


class _SavePlanner(SavePlanner):
    """Hands torch's writer the parts of one rank's pieces, each through the same buffer on the host."""

    def __init__(self, pieces: Iterable[Piece]) -> None:
        self._parts = {MetadataIndex(_stored_key(part), part.offset): part for part in split_into_parts(pieces)}
        part_bytes = [part.view.nbytes for part in self._parts.values()]
        self._buffer = bytearray(max(part_bytes, default=0))

    def set_up_planner(self, state_dict: object, storage_meta: object = None, is_coordinator: bool = False) -> None:
        """Do nothing, since the pieces take the place of a state dict."""

    def create_local_plan(self) -> SavePlan:
        items = []
        for index, part in self._parts.items():
            data = TensorWriteData(
                chunk=_to_chunk_metadata(part),
                properties=TensorProperties(part.view.dtype),
                size=torch.Size(part.full_shape),
            )
            items.append(WriteItem(index, WriteItemType.SHARD, tensor_data=data))
        return SavePlan(items)

    def create_global_plan(self, all_plans: list[SavePlan]) -> tuple[list[SavePlan], Metadata]:
        return create_default_global_save_plan(all_plans)

    def finish_plan(self, new_plan: SavePlan) -> SavePlan:
        return new_plan

    def resolve_data(self, write_item: WriteItem) -> Tensor:
        """Return a copy of one part, valid until the next call. Raises ValueError if trained values are not finite."""
        part = self._parts[write_item.index]
        view = part.view

        # Given the view itself, torch 2.13's writer would copy it, and keep every copy until the last is written.
        flat = torch.frombuffer(self._buffer, dtype=view.dtype, count=view.numel())
        copy = flat.view(view.shape).copy_(view)

        # Weights can overflow even with finite gradients. Frozen tensors are exempt, since a mask may hold infinities.
        if not part.is_frozen and not _is_finite(copy):
            raise ValueError(f"{_stored_key(part)} is not finite")
        return copy


def _is_finite(tensor: Tensor) -> bool:
    """Return whether all values are finite, without the temporary tensor that `isfinite` would allocate."""
    smallest, largest = tensor.aminmax()
    return math.isfinite(smallest) and math.isfinite(largest)


class _MetadataUnpickler(pickle.Unpickler):
    """Reads the pickle in `.metadata`, allowing only the plain records that it is made of, so that it runs no code."""

    _ALLOWED_CLASSES = (
        Metadata,
        MetadataIndex,
        StorageMeta,
        TensorStorageMetadata,
        ChunkStorageMetadata,
        TensorProperties,
        torch.Size,
        *checkpoint_metadata_classes(),
    )

    def find_class(self, module: str, name: str) -> object:
        for allowed in self._ALLOWED_CLASSES:
            if module == allowed.__module__ and name == allowed.__name__:
                return allowed
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        # A layout is pickled as a call of this function. All stored tensors are dense.
        if module == "torch.serialization" and name == "_get_layout":
            return lambda _: torch.strided
        # The index records its folder's path, whose class has moved between Python versions.
        if module in ("pathlib", "pathlib._local") and name == PosixPath.__name__:
            return PurePosixPath
        raise pickle.UnpicklingError(f"it would call {module}.{name}")


class StoredTensors(FileSystemReader):
    """Reads a checkpoint's tensors into pieces of any layout. Each rank reads on its own, with no collective."""

    def __init__(self, folder: Path) -> None:
        """Read the index, and raise Damaged unless it describes complete tensors in files that are long enough."""
        super().__init__(folder)
        self._folder = folder
        try:
            content = (folder / METADATA).read_bytes()
            self._metadata: Metadata = _MetadataUnpickler(io.BytesIO(content)).load()
            incomplete = _find_incomplete_tensor(self._metadata)
            truncated = _find_truncated_files(self._metadata, folder)
        except Exception as error:  # Unpickling damaged bytes can raise any exception.
            raise DamagedCheckpointError(folder, f"{METADATA} cannot be read: {error}") from None

        if incomplete:
            raise DamagedCheckpointError(folder, f"a part of {incomplete} is missing")
        if truncated:
            raise DamagedCheckpointError(folder, f"{truncated[0]} is cut short")

    def read_metadata(self, *args: object, **kwargs: object) -> Metadata:
        """Return the index that was read safely. torch's own method would unpickle the file without restriction."""
        return self._metadata

    def fill(self, pieces: Iterable[Piece]) -> None:
        """Overwrite each piece's view with its stored values, converted to the view's dtype."""
        planner = _LoadPlanner(self._folder, self._metadata, pieces)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "torch.distributed is disabled")
                load({}, storage_reader=self, planner=planner, no_dist=True)
        except CheckpointException as error:
            (failure,) = error.failures.values()
            cause, _traceback = failure
            first_sentence = str(cause).partition(".")[0]
            raise DamagedCheckpointError(self._folder, f"a tensor cannot be read ({first_sentence})") from None


def _find_truncated_files(metadata: Metadata, folder: Path) -> list[str]:
    """Return the sorted names of the files that end before the last part that the index places in them."""
    needed_bytes: dict[str, int] = {}
    for location in metadata.storage_data.values():
        name = location.relative_path
        end = location.offset + location.length
        needed_bytes[name] = max(end, needed_bytes.get(name, 0))
    return [name for name in sorted(needed_bytes) if (folder / name).stat().st_size < needed_bytes[name]]


class _LoadPlanner(LoadPlanner):
    """Tells torch's reader which stored parts overlap each piece, and has it copy them straight into the piece."""

    def __init__(self, folder: Path, metadata: Metadata, pieces: Iterable[Piece]) -> None:
        self._views: dict[MetadataIndex, Tensor] = {}
        self._items: list[ReadItem] = []
        for piece in pieces:
            key = _stored_key(piece)
            stored = metadata.state_dict_metadata.get(key)
            if not isinstance(stored, TensorStorageMetadata) or tuple(stored.size) != piece.full_shape:
                raise InputError(f"{folder} holds another model: it has no {key} of the shape {piece.full_shape}.")
            self._views[MetadataIndex(key, piece.offset)] = piece.view
            self._items += create_read_items_for_chunk_list(key, stored, [_to_chunk_metadata(piece)])

    def set_up_planner(self, *args: object, **kwargs: object) -> None:
        """Do nothing, since the pieces take the place of a state dict."""

    def create_local_plan(self) -> LoadPlan:
        return LoadPlan(self._items)

    def create_global_plan(self, global_plan: list[LoadPlan]) -> list[LoadPlan]:
        return global_plan

    def finish_plan(self, central_plan: LoadPlan) -> LoadPlan:
        return central_plan

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        raise AssertionError("the plan asks only for tensors")

    def resolve_tensor(self, read_item: ReadItem) -> Tensor:
        """Return the region of a piece's view that one stored part fills."""
        extents = zip(read_item.dest_offsets, read_item.lengths, strict=True)
        region = tuple(slice(start, start + size) for start, size in extents)
        return self._views[read_item.dest_index][region]

    def commit_tensor(self, read_item: ReadItem, tensor: Tensor) -> None:
        """Do nothing, since the reader has written into the piece's own memory."""
