"""Compares the CPU's gated delta net and Mamba2 with transformers' token-by-token functions."""

from itertools import accumulate
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close
from transformers.models.nemotron_h import modeling_nemotron_h as nemotron
from transformers.models.qwen3_next.modeling_qwen3_next import torch_recurrent_gated_delta_rule
from vllm.model_executor.layers.mamba.ops.cpu import causal_conv1d, mamba_ssm
from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadata

from quantcal_worker.engine.cpu import delta_net
from quantcal_worker.engine.cpu.operators import register_operators

KEY_HEADS, VALUE_HEADS, KEY_SIZE, VALUE_SIZE, TAPS, BLOCKS = 2, 4, 8, 6, 4, 6
WIDTHS = [KEY_HEADS * KEY_SIZE, KEY_HEADS * KEY_SIZE, VALUE_HEADS * VALUE_SIZE]
CHANNELS = sum(WIDTHS)
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


@pytest.fixture(autouse=True)
def _operators():
    torch.manual_seed(0)
    register_operators()


@pytest.fixture
def layer():
    """The caches have room for one draft token, and hold what an earlier request left there."""
    return SimpleNamespace(
        conv1d=SimpleNamespace(weight=torch.randn(CHANNELS, 1, TAPS), bias=None),
        # The heads range from barely forgetting to forgetting all at once.
        A_log=torch.tensor([-6.0, -2, 0, 3]),
        dt_bias=torch.randn(VALUE_HEADS),
        key_dim=WIDTHS[0],
        tp_size=1,
        head_k_dim=KEY_SIZE,
        head_v_dim=VALUE_SIZE,
        kv_cache=(
            torch.full((BLOCKS, TAPS, CHANNELS), torch.nan),
            torch.full((BLOCKS, VALUE_HEADS, VALUE_SIZE, KEY_SIZE), torch.nan),
        ),
    )


def _tokens(count):
    """Each row is a token's convolved channels, and then its `b` and `a`."""
    return torch.randn(count, CHANNELS + 2 * VALUE_HEADS)


def _expected(layer, tokens):
    inputs, b, a = tokens[None].split([CHANNELS, VALUE_HEADS, VALUE_HEADS], dim=-1)
    mixed = nemotron.causal_conv1d_fn(inputs.mT, layer.conv1d.weight[:, 0], activation="silu").mT
    queries, keys, values = mixed.split(WIDTHS, dim=-1)
    output, _ = torch_recurrent_gated_delta_rule(
        *(each.unflatten(2, (KEY_HEADS, -1)).repeat_interleave(2, 2) for each in (queries, keys)),
        values.unflatten(2, (VALUE_HEADS, -1)),
        g=-layer.A_log.exp() * functional.softplus(a + layer.dt_bias),
        beta=b.sigmoid(),
        use_qk_l2norm_in_kernel=True,
    )
    return output[0]


def _step(layer, pieces, **fields):
    """Runs the pieces as one batch. The fields are those of vLLM's metadata."""
    tokens = torch.cat(pieces)
    fields = {name: torch.tensor(value) for name, value in fields.items()}
    batch = GDNAttentionMetadata(*[0] * 6, len(tokens), **fields)
    output = torch.empty(len(tokens), VALUE_HEADS, VALUE_SIZE)
    delta_net.run_batch(layer, batch, *tokens.split([CHANNELS, *[VALUE_HEADS] * 2], 1), output)
    return output.split([len(piece) for piece in pieces])


def _prefill(layer, pieces, blocks, resumed):
    return _step(
        layer,
        pieces,
        non_spec_query_start_loc=[0, *accumulate(map(len, pieces))],
        non_spec_state_indices_tensor=blocks,
        has_initial_state=resumed,
    )


def test_a_delta_net_resumes_each_sequence_from_its_own_block(layer):
    long, short = _tokens(200), _tokens(4)
    long_1, short_1 = _prefill(layer, [long[:130], short[:1]], [3, 1], [False, False])
    short_2, long_2 = _prefill(layer, [short[1:3], long[130:199]], [1, 3], [True, True])
    long_3, short_3 = _step(
        layer,
        [long[199:], short[3:]],
        non_spec_query_start_loc=[0, 1, 2],
        non_spec_state_indices_tensor=[3, 1],
    )
    assert_close(torch.cat([long_1, long_2, long_3]), _expected(layer, long), **CLOSE)
    assert_close(torch.cat([short_1, short_2, short_3]), _expected(layer, short), **CLOSE)


@pytest.mark.parametrize("accepted", [1, 2])
def test_a_delta_net_forgets_a_draft_token_only_if_it_was_rejected(layer, accepted):
    prompt, first, second, newcomer = _tokens(5), _tokens(2), _tokens(2), _tokens(3)
    drafting = {"spec_query_start_loc": [0, 2], "spec_state_indices_tensor": [[2, 4]]}
    _prefill(layer, [prompt], [2], [False])
    _step(layer, [first], **drafting, num_accepted_tokens=[1])
    checked, prefilled = _step(
        layer,
        [second, newcomer],
        **drafting,
        num_accepted_tokens=[accepted],
        spec_token_indx=[0, 1],
        non_spec_token_indx=[2, 3, 4],
        non_spec_query_start_loc=[0, 3],
        non_spec_state_indices_tensor=[1],
        has_initial_state=[False],
    )
    kept = torch.cat([prompt, first[:accepted], second])
    assert_close(checked, _expected(layer, kept)[-2:], **CLOSE)
    assert_close(prefilled, _expected(layer, newcomer), **CLOSE)


def test_mamba_prefills_two_sequences_and_then_decodes_them():
    lengths, prompts = [150, 1], 151
    x, dt = torch.randn(prompts + 2, VALUE_HEADS, VALUE_SIZE), torch.randn(prompts + 2, VALUE_HEADS)
    b, c = torch.randn(2, prompts + 2, KEY_HEADS, KEY_SIZE)
    a, (d, dt_bias) = -torch.tensor([0.002, 0.1, 1, 16]), torch.randn(2, VALUE_HEADS)
    first_states = torch.randn(2, VALUE_HEADS, VALUE_SIZE, KEY_SIZE)

    def one_token(rows):
        steps = dt[rows, :, None].expand(-1, -1, VALUE_SIZE)
        return x[rows], steps, a[:, None, None].expand(-1, VALUE_SIZE, KEY_SIZE), b[rows], c[rows]

    by_channel = {"D": d[:, None].expand(-1, VALUE_SIZE), "dt_softplus": True}
    by_channel["dt_bias"] = dt_bias[:, None].expand(-1, VALUE_SIZE)
    expected, states = torch.empty_like(x), first_states.clone()
    for row, sequence in enumerate([0] * lengths[0] + [1, 0, 1]):
        expected[row] = nemotron.mamba2_selective_state_update(
            states[sequence, None], *one_token([row]), **by_channel
        )[0]

    output, cache = torch.empty_like(x), torch.zeros(BLOCKS, *first_states.shape[1:])
    blocks = torch.tensor([[4], [2]])
    cache[blocks[:, 0]] = mamba_ssm._mamba_chunk_scan_combined_fwd_cpu(
        *(x[:prompts], dt[:prompts], a, b[:prompts], c[:prompts]),
        chunk_size=128,
        out=output[:prompts],
        D=d,
        dt_bias=dt_bias,
        dt_softplus=True,
        initial_states=first_states,
        cu_seqlens=torch.tensor([0, *accumulate(lengths)]),
    )
    mamba_ssm.selective_state_update(
        cache,
        *one_token([-2, -1]),
        **by_channel,
        state_batch_indices=blocks,
        dst_state_batch_indices=blocks,
        out=output[prompts:],
    )
    assert_close(output, expected, **CLOSE)
    assert_close(cache[blocks[:, 0]], states, **CLOSE)


def test_mambas_convolution_advances_by_one_token_and_refuses_drafts():
    weight, bias, x = torch.randn(CHANNELS, TAPS), torch.randn(CHANNELS), torch.randn(2, CHANNELS)
    cache, blocks = torch.randn(BLOCKS, CHANNELS, TAPS - 1), torch.tensor([4, 2])
    histories = cache[blocks]
    expected = nemotron.causal_conv1d_update(x[..., None], histories, weight, bias, "silu")

    output = causal_conv1d.causal_conv1d_update_cpu(x, cache, weight, bias, "silu", blocks)
    assert_close(output, expected[..., 0])
    assert_close(cache[blocks], histories)
    with pytest.raises(NotImplementedError, match="need a GPU to check draft tokens"):
        causal_conv1d.causal_conv1d_update_cpu(x, cache, weight, bias, "silu", blocks[None])
