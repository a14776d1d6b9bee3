"""The benchmarks of whole models, at a tiny size."""

import in_transformers
import pytest
import torch
from session import Session
from support.oracle import assert_same

pytestmark = pytest.mark.xdist_group("writers")
SIZES = in_transformers.QWEN3_30B | {"vocab_size": 64, "hidden_size": 64, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 4, "head_dim": 16, "moe_intermediate_size": 32, "num_experts": 8}


@pytest.mark.parametrize("decodes", [False, True])
def test_each_implementation_is_timed(decodes):
    row = in_transformers.speed(Session(torch.device("cpu"), rehearsal=True), (SIZES, 2, decodes))
    assert len(row) == 3 and in_transformers.with_speeds({"": row})[""]["speed"] > 0


def test_each_recipe_of_the_dense_model_is_timed():
    sizes = {name: SIZES.get(name, 64) for name in in_transformers.LLAMA_8B}
    row = in_transformers.dense_speeds(Session(torch.device("cpu"), rehearsal=True), (sizes, 4, 2))
    table = in_transformers.dense_model.summarise({"": row})
    assert len(table) == 5 and all({"BF16", "tensorwise", "mxfp8"} < set(each) for each in table.values())


@torch.no_grad()
def test_a_decode_step_can_be_repeated_and_needs_no_mask():
    model = in_transformers.random_model("qwen3_moe", SIZES, "cpu").float()
    step = in_transformers.decode_step(model, 2)
    assert_same(step(), step())
    torch.testing.assert_close(in_transformers.decode_step(model, 2, masked=False)(), step())
