import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import runs
from flowlm.compilation import compiled, fusable
from flowlm.errors import FlowlmError
from flowlm.models import attention
from flowlm.models.attention import attend, attending_with, backend_seconds, preferred

CPU = torch.device("cpu")


def inputs(width):
    return torch.randn(3, 2, 256, 2, width, generator=torch.Generator().manual_seed(0)).bfloat16()


def assert_is_attention(result, q, k, v):
    scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), k.float()) / q.shape[-1] ** 0.5
    expected = torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v.float())
    assert (result - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("choice", ["auto", "flash"])
@pytest.mark.parametrize("width", [16, 66])
def test_heads_of_any_even_width(choice, width):
    with attending_with(choice):
        assert_is_attention(attend(*inputs(width)), *inputs(width))


def test_flash_attn_gets_its_own_layout_and_the_unpadded_scale(monkeypatch):
    seen = []

    def flash_attn_func(q, k, v, dropout_p=0.0, softmax_scale=None):
        seen.append(q.shape)
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        return F.scaled_dot_product_attention(*heads_first, scale=softmax_scale).transpose(1, 2)

    monkeypatch.setattr(attention, "flash_attn_func", flash_attn_func)
    with attending_with("flash-attn"):
        assert_is_attention(attend(*inputs(66)), *inputs(66))
    assert seen == [(2, 256, 2, 72)]


def test_auto_prefers_flash_attn_then_the_fastest():
    assert preferred({"flash-attn": 3, "cudnn": 1}) == "flash-attn"
    assert preferred({"cudnn": 2, "flash": 1, "efficient": 3}) == "flash"
    assert preferred({"cudnn": 1.01, "flash": 1}) == "cudnn"


def test_backends_can_be_timed_in_the_midst_of_compiling_a_checkpointed_block(monkeypatch):
    """As `auto` does on a GPU. Of torch's fused kernels, only flash runs on a CPU."""
    chosen = []

    def backend_for(choice, *shape):
        chosen.append(preferred(backend_seconds(*shape)))
        return chosen[-1]

    monkeypatch.setattr(attention, "flash_attn_func", None)
    monkeypatch.setattr(attention, "_backend_for", torch.compiler.assume_constant_result(backend_for))
    backend_seconds.cache_clear()
    qkv, random_state = inputs(24).requires_grad_(), torch.get_rng_state()
    with compiled(True, "aot_eager"):
        result = checkpoint(fusable()(lambda x: attend(*x)), qkv, use_reentrant=False)
        result.sum().backward()
    assert chosen == ["flash"]
    assert_is_attention(result, *qkv)
    assert qkv.grad.any() and torch.equal(torch.get_rng_state(), random_state)


def test_the_choice_reaches_a_function_that_is_already_compiled():
    fused = fusable()(lambda x: attend(*x))
    with compiled(True, "aot_eager"):
        fused(inputs(16))
        with (
            attending_with("cudnn"),
            pytest.raises(Exception, match=r"No viable backend|No available kernel"),
        ):
            fused(inputs(16))


@pytest.mark.parametrize(("choice", "cause"), [("flash-attn", "is not installed"), ("cudnn", "does not run")])
def test_a_missing_backend_is_refused_before_any_feature_is_computed(tmp_path, monkeypatch, choice, cause):
    monkeypatch.setattr(attention, "flash_attn_func", None)
    with pytest.raises(FlowlmError, match=f"train.attention: {choice} {cause}"):
        runs.train(tmp_path / "run", tmp_path, f"train.attention={choice}")
    assert not list(tmp_path.glob("encoder-*"))
