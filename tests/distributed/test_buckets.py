"""What one rank packs, the other unpacks: the same values, laid out as they were traced."""

import pytest
import torch
from torch import fx

from fxplace.distributed.buckets import Bucket

HOST = torch.device("cpu")


def awkward_tensors():
    generator = torch.Generator().manual_seed(0)

    def drawn(*shape, dtype=torch.float32):
        return torch.randn(shape, generator=generator, dtype=dtype)

    return [
        drawn(3, 5),
        drawn(),
        drawn(5, 3).t(),
        drawn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
        drawn(4, 1, 3).expand(4, 6, 3),
        drawn(0, 3),
        drawn(7) > 0,
        drawn(3, dtype=torch.complex64).conj(),
        drawn(300, 300),
        drawn(300, 300).t(),
    ]


def round_trip(traced, sent):
    graph = fx.Graph()
    nodes = [graph.placeholder(f"value_{number}") for number in range(len(traced))]
    for node, value in zip(nodes, traced, strict=True):
        node.meta["val"] = value
    bucket = Bucket([nodes[:2], nodes[2:]], [value.shape for value in traced])
    buffers = bucket.blank(HOST)
    for buffer, packed in zip(buffers, bucket.pack([tuple(sent[:2]), tuple(sent[2:])], HOST), strict=True):
        buffer.view(torch.uint8).copy_(packed.view(torch.uint8))
    return [value for bundle in bucket.unpack(buffers, HOST) for value in bundle]


@pytest.mark.parametrize("rearrange", [lambda value: value, torch.Tensor.contiguous], ids=["as-traced", "otherwise"])
def test_values_arrive_whole_aligned_and_in_their_traced_order(rearrange):
    traced = awkward_tensors()
    arrived = round_trip(traced, [rearrange(value) for value in traced])
    torch.testing.assert_close(arrived, traced, rtol=0, atol=0, check_stride=True)
    assert all(value.storage_offset() % 16 == 0 for value in arrived)


def test_the_gaps_of_a_slice_do_not_travel():
    column = torch.arange(12.0).view(3, 4)[:, 1]
    (arrived,) = round_trip([column], [column])
    assert (arrived.tolist(), arrived.untyped_storage().nbytes()) == ([1, 5, 9], 12)
