"""The `hopper` backend's kernels for a whole expert layer of a few tokens."""

import pytest
import torch
from support.four_bit import BLOCKS, four_bit
from support.fused import factors
from support.hopper import some
from support.operands import framed, randn, relaid, scaled
from support.oracle import E4M3, E5M2, ROUNDING_ERROR, values

from gemm_backends._engine.matrices import Side
from gemm_backends._runtime import probe
from gemm_backends._spec.expert_layer import ExpertLayer
from gemm_backends._spec.problem import Matrix
from gemm_backends.backends._hopper import few_tokens

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
EXPERTS = 5
_CASES = [
    ("128x128", E4M3, BF16, "silu", 272, 144, 3, torch.int32),
    ("mxfp8", E5M2, F32, "gpt_oss", 656, 48, 10, torch.int64),
    ("nvfp4", None, BF16, "silu", 288, 96, 2, torch.int32),
    ("mxfp4", None, F16, "gpt_oss", 1312, 64, 4, torch.int32),
]
_ON_A_CARD = [
    ("mxfp4", None, BF16, "silu", 8224, 768, 8, torch.int64),
    ("rowwise", E4M3, F16, "gelu", 2048, 768, 8, torch.int64),
    ("tensorwise", E4M3, BF16, "gelu_tanh", 16, 4112, 1, torch.int32),
]


@pytest.mark.parametrize(
    "scaling, codes, dtype, gate, hidden, inner, top_k, id_type", some(_CASES + _ON_A_CARD, *_CASES), ids=str
)
def test_a_ragged_layer(hopper_kernels, scaling, codes, dtype, gate, hidden, inner, top_k, id_type):
    device = hopper_kernels
    shapes = (EXPERTS, 2 * inner, hidden), (EXPERTS, hidden, inner)
    stacks = [four_bit(n, scaling, device) if scaling in BLOCKS else scaled(n, scaling, device, codes) for n in shapes]
    biases = [randn(EXPERTS, stack.shape[1], device=device) if top_k > 1 else None for stack in stacks]
    x, weights = randn(4, hidden, dtype=dtype, device=device) / 16, randn(4, top_k, dtype=dtype, device=device)
    ids = torch.randint(EXPERTS, (4, top_k), dtype=id_type)
    ids[1, 0], ids[2, -1], ids[3, 0] = -1, EXPERTS, 2**32 if id_type == torch.int64 else -2
    weights[1, 0] = torch.nan
    ids, (out, _) = relaid(ids.to(device), "transposed"), framed(4, hidden, dtype, device)
    layer = ExpertLayer(
        Matrix.of(x),
        *(Side.of_weight(stack._stored, False, "grouped", stack.shape[2]).operand for stack in stacks),
        *(None if tensor is None else Matrix.of(tensor) for tensor in (ids, weights, *biases, out)),
        *(inner, gate),
    )
    assert few_tokens.seconds(layer, probe.describe(device)) > 0
    held = (tensor for stack in stacks for tensor in (stack.data, stack.scale))
    few_tokens.bind(layer, out.device)(x, *held, ids, weights, *biases, out, *(stack.global_scale for stack in stacks))

    gate_up, down = map(values, stacks)
    first, second = (torch.zeros(EXPERTS, 1, device=device) if bias is None else bias for bias in biases)
    for token in range(3):
        wanted = torch.zeros(hidden, dtype=torch.float64, device=device)
        for expert, weight in zip(ids[token].tolist(), weights[token].tolist(), strict=True):
            if 0 <= expert < EXPERTS:
                between = torch.mul(*factors(gate_up[expert] @ x[token].double() + first[expert], gate))
                wanted += weight * (down[expert] @ between + second[expert])
        assert (out[token] - wanted).norm() <= (1e-5 + ROUNDING_ERROR[dtype]) * wanted.norm()
    assert out[3].isnan().all()
