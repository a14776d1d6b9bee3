"""The portable kernels' benchmarks, at tiny sizes in the interpreter."""

import os

import doc_blocks
import portable
import pytest
import torch
from harness.layers import LayerSize
from harness.suites import Groups
from session import Session

import gemm_backends as gb

CPU = Session(torch.device("cpu"), rehearsal=True)


def test_each_recipe_is_timed_beside_bf16(emulate):
    emulate("sm_90", fresh=False)
    rows = {
        "dense": portable.product(CPU, ((3, 16, 64), None)),
        "grouped": portable.product(CPU, ((4, 16, 64), Groups(2))),
        "layer": portable.layer(CPU, LayerSize(1, 1, 1, 64, 32)),
    }
    assert all(set(row) == {"BF16", "control", "rowwise", "blockwise", "mxfp8"} for row in rows.values())
    assert [line[0] for line in doc_blocks.portable(rows)][1:] == [*rows, "**x BF16**"]


def test_tensor_descriptors_are_off_only_while_it_measures():
    def route():
        return gb.explain(4096, 4096, 7168, "blockwise", device="H200", backend="triton").route.name

    before = route(), dict(os.environ)
    with pytest.raises(ArithmeticError), portable.plain_loads():
        assert route() == "aligned"
        raise ArithmeticError
    assert (route(), dict(os.environ)) == before and before[0] == "large"
