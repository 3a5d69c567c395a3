import itertools

import pytest
import torch

from xbackend.pieces import Shard, Span, boxes


@pytest.mark.parametrize("shape", [(), (5,), (3, 4), (2, 3, 2)])
def test_any_flat_range_becomes_a_few_boxes_in_order(shape):
    numbers = torch.arange(torch.Size(shape).numel()).view(shape)
    for start, stop in itertools.combinations(range(numbers.numel() + 1), 2):
        found = list(boxes(shape, start, stop))
        cut = [numbers[tuple(slice(c, c + s) for c, s in zip(*box, strict=True))].flatten() for box in found]
        assert torch.cat(cut).tolist() == list(range(start, stop))
        assert len(found) <= max(1, 2 * len(shape) - 1)


def test_pieces_of_a_fused_transposed_shard_are_views_in_upstream_coordinates():
    full = torch.arange(3 * 12.0).view(3, 12)
    local = torch.cat([full[:, 2:4], full[:, 6:8], full[:, 10:12]], dim=1).t().contiguous()
    shard = Shard("qkv", (3, 12), 0, (Span(0, 2, 2), Span(2, 6, 2), Span(4, 10, 2)), transposed=True)
    pieces = list(shard.pieces("weight", (6, 3), local.view(-1)[4:17], start=4))
    assert sum(piece.view.numel() for piece in pieces) == 13
    for piece in pieces:
        assert torch.equal(piece.view, full[piece.slices])
        piece.view.fill_(-1)
    assert (local.view(-1) == -1).tolist() == [4 <= index < 17 for index in range(18)]
