"""Pieces are views of a rank's memory, in the coordinates of the unsharded upstream tensor."""

import itertools
import math

import pytest
import torch

from xbackend.pieces import ShardSpec, Span, flat_range_to_boxes


def select(tensor, box):
    extents = zip(box.corner, box.size, strict=True)
    return tensor[tuple(slice(start, start + size) for start, size in extents)]


@pytest.mark.parametrize("shape", [(), (5,), (3, 4), (2, 3, 2)])
def test_any_flat_range_becomes_a_few_boxes_in_order(shape):
    numbers = torch.arange(math.prod(shape)).view(shape)
    most_boxes = max(1, 2 * len(shape) - 1)

    for start, stop in itertools.combinations(range(numbers.numel() + 1), 2):
        boxes = list(flat_range_to_boxes(shape, start, stop))

        selected = [select(numbers, box).flatten() for box in boxes]
        assert torch.cat(selected).tolist() == list(range(start, stop))
        assert len(boxes) <= most_boxes


def test_pieces_of_a_fused_transposed_shard_are_views_in_upstream_coordinates():
    # Upstream has Q, K and V side by side, in four columns each. This rank has the last two columns of each.
    full = torch.arange(3 * 12.0).view(3, 12)
    local = torch.cat([full[:, 2:4], full[:, 6:8], full[:, 10:12]], dim=1).t().contiguous()
    spans = (Span(0, 2, 2), Span(2, 6, 2), Span(4, 10, 2))
    spec = ShardSpec("qkv", full_shape=(3, 12), dim=0, spans=spans, transposed=True)

    pieces = list(spec.pieces("weight", (6, 3), local.view(-1)[4:17], start=4))

    assert sum(piece.view.numel() for piece in pieces) == 13
    for piece in pieces:
        assert torch.equal(piece.view, full[piece.slices])
        piece.view.fill_(-1)
    is_overwritten = (local.view(-1) == -1).tolist()
    assert is_overwritten == [4 <= index < 17 for index in range(18)]
