import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from flowlm.data.codecs import PackedBatch, encode

BOUNDS = {"content": 0.01, "tail": 0.025}
CPU = torch.device("cpu")


def decode(records, width):
    return PackedBatch(records, list(BOUNDS), width, CPU).decode()


def awkward_block(rows, width, spread, outlier):
    block = torch.randn(width) + spread * torch.randn(rows, width)
    block[:1, :1] *= outlier  # as the first token's few huge channels are
    return block


@settings(derandomize=True, max_examples=80, deadline=None)
@given(
    st.integers(0, 10**6),
    st.integers(1, 70),
    st.lists(st.tuples(st.integers(1, 30), st.integers(0, 30)), min_size=1, max_size=4),
    st.sampled_from([0.0, 0.1, 0.5, 30.0]),
    st.sampled_from([1.0, 1e4]),
    st.sampled_from(["compact", "bf16", "fp32"]),
)
def test_every_block_comes_back_in_order_within_its_bound(seed, width, sizes, spread, outlier, codec):
    torch.manual_seed(seed)
    rows = [
        {name: awkward_block(n, width, spread, outlier) for name, n in zip(BOUNDS, pair, strict=True)}
        for pair in sizes
    ]
    decoded = iter(
        decode([encode(row, BOUNDS, codec) for row in rows], width).split([n for pair in sizes for n in pair])
    )
    for row in rows:
        for name, block in row.items():
            if codec == "compact":
                assert (next(decoded) - block).norm() <= BOUNDS[name] * block.norm()
            else:
                assert torch.equal(next(decoded), block.bfloat16().float() if codec == "bf16" else block)


def test_more_bits_are_spent_where_the_bound_would_fail():
    torch.manual_seed(0)
    bits = []
    for spread in (0.1, 0.4, 10.0):
        blocks = {"content": torch.zeros(9, 256), "tail": awkward_block(100, 256, spread, 1)}
        stored = safetensors.torch.load(encode(blocks, BOUNDS, "compact"))
        bits.append(stored["tail.codes"].shape[1] * 8 // 256)
    assert bits == [4, 6, 8]


def test_the_documented_layout_decodes_without_our_code():
    torch.manual_seed(0)
    record = encode({"content": torch.randn(9, 64), "tail": awkward_block(50, 64, 0.1, 1)}, BOUNDS, "compact")
    stored = {name: tensor.float() for name, tensor in safetensors.torch.load(record).items()}
    codes = torch.cat([stored["tail.codes"] % 16, stored["tail.codes"] // 16], dim=1)
    tail = stored["tail.centre"] + stored["tail.spread"] * stored["tail.step"][:, None] * (codes - 7.5)
    torch.testing.assert_close(decode([record], 64)[9:], tail)


def test_a_row_at_the_paper_s_shapes_takes_at_most_1_1_mb():
    torch.manual_seed(0)
    encoder = {"content": torch.randn(232, 1024), "tail": awkward_block(792, 1024, 0.15, 1)}
    teacher = {"summary": torch.randn(2, 2048), "response": torch.randn(169, 2048)}
    size = len(encode(encoder, BOUNDS, "compact")) + len(
        encode(teacher, dict.fromkeys(teacher, 0.01), "compact")
    )
    assert size <= 1.1e6
