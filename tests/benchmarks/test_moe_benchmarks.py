"""The expert layer's benchmarks, at tiny sizes on the CPU."""

import four_bit
import moe
import pytest
import torch
from harness.layers import LayerSize, layer_error, random_experts, random_tokens
from harness.peers import bf16_layer
from session import Session

import gemm_backends as gb

CPU, SIZE = Session(torch.device("cpu"), rehearsal=True), LayerSize(5, 2, 3, 128, 64)


def test_each_recipe_is_timed_beside_bf16():
    for row in (moe.measure(CPU, SIZE), moe.mlp(CPU, (5, 128, 64))):
        assert set(row) == {"BF16", "control", "tensorwise", "rowwise", "blockwise", "mxfp8"}


def test_both_four_bit_formats_are_timed_beside_bf16():
    for row in (four_bit.dense(CPU, (3, 64, 128)), four_bit.layer(CPU, SIZE)):
        assert set(row) == {"BF16", "control", "mxfp4", "nvfp4"}


def test_the_bf16_layer_is_the_same_layer():
    (batch,), (experts,) = random_tokens(SIZE, CPU.device), random_experts(SIZE, CPU.device)
    assert layer_error(bf16_layer(batch.x, *experts, batch.ids, batch.weights)(), batch, *experts) < 0.02


def test_a_layer_with_the_wrong_experts_is_not_timed(monkeypatch):
    right = gb.moe
    monkeypatch.setattr(gb, "moe", lambda x, up, down, ids, weights: right(x, up, down, ids.roll(1, 0), weights))
    with pytest.raises(ArithmeticError, match="moe in tensorwise has an error"):
        moe.measure(CPU, SIZE)
