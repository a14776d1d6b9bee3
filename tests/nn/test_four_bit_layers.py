"""The inference layers with four-bit weights, and the refusal to train in four bits."""

import copy
import io
import pickle

import pytest
import torch
from safetensors.torch import save_file
from support.four_bit import BLOCKS, assert_quantised, four_bit
from support.operands import bits, randn
from support.oracle import assert_product, assert_same, values

import gemm_backends as gb
from gemm_backends.nn import QuantizedExperts, QuantizedLinear

each_format = pytest.mark.parametrize("name", BLOCKS)


@each_format
def test_a_converted_layer(device, name):
    plain, x = torch.nn.Linear(75, 24, device=device), randn(3, 75, device=device)
    layer = gb.nn.convert(copy.deepcopy(plain), name, inference=True, activations="none")
    assert layer.recipe == name and layer.weight.shape == (24, 75)
    assert_quantised(layer.weight.scaled, plain.weight, name)
    wanted = values(layer.weight.scaled)
    assert_product(layer(x), x, wanted.T, layer.bias)
    assert_product(x @ layer.weight[4:].T, x, wanted[4:].T)
    assert_same(layer.weight + 0, wanted.float())
    assert_same(values(layer.to("cpu", torch.bfloat16).weight.scaled), wanted)
    assert_same(gb.nn.dequantize(layer, dtype=torch.float64).weight, wanted)


@each_format
def test_the_state_dict_and_pickles(tmp_path, name):
    static = 0.02 if name == "nvfp4" else None
    layer, x = QuantizedLinear.from_scaled(four_bit((8, 64), name), activations=name, input_scale=static), randn(3, 64)
    assert_product(layer(x), gb.quantize(x, name, global_scale=static), layer.weight.scaled.T)
    state, file = layer.state_dict(), io.BytesIO()
    assert set(state) == {"weight", "weight_scale", "activations", *["weight_scale_2", "input_scale"] * bool(static)}
    torch.save(state, file)
    for again in (torch.load(io.BytesIO(file.getvalue()), weights_only=True), pickle.loads(pickle.dumps(state))):
        with torch.device("meta"):
            other = QuantizedLinear(64, 8, False, recipe=name)
        other.to_empty(device="cpu").load_state_dict(again)
        assert_same(other(x), layer(x))
    assert_same(pickle.loads(pickle.dumps(layer))(x), layer(x))
    save_file({f"a.{key}": tensor for key, tensor in state.items()}, tmp_path / "model.safetensors")
    loaded = gb.checkpoint.load_into(torch.nn.ModuleDict({"a": torch.nn.Linear(64, 8, False)}), tmp_path).a
    assert_same(values(loaded.weight.scaled), values(layer.weight.scaled))

    for wrong in (
        torch.nn.Linear(64, 8, False),
        *(QuantizedLinear(64, 8, False, recipe=r) for r in {"mxfp8", *BLOCKS} - {name}),
    ):
        with pytest.raises(RuntimeError, match="weight"):
            wrong.load_state_dict(state, strict=False)


def test_nvfp4s_two_other_scales_are_never_lost_or_misread():
    layer = QuantizedLinear.from_scaled(four_bit((8, 64), "nvfp4"), activations="nvfp4", input_scale=0.02)
    before, state = values(layer.weight.scaled), layer.state_dict()
    state["weight_scale_2"].mul_(2)
    assert_same(values(layer.weight.scaled), 2 * before)
    for missing, message in (("weight_scale_2", "weight_scale_2 is missing"), ("activations", "for FP8 activations")):
        with pytest.raises(RuntimeError, match=message):
            layer.load_state_dict({key: each for key, each in state.items() if key != missing}, strict=False)
    with pytest.raises(ValueError, match="input_scale is set; wanted 'nvfp4'"):
        layer.activations = "auto"


def test_a_weight_that_is_exact_by_rows_is_refilled_in_place(hopper_kernels):
    weights = [four_bit((128, 512), "mxfp4", hopper_kernels, binades) for binades in (4, 10, 40)]
    layer, x = (
        QuantizedLinear.from_scaled(weights[0], activations="none"),
        randn(2, 512, dtype=torch.bfloat16, device=hopper_kernels),
    )
    layer.backend, held = "hopper", dict(layer.weight._held.tensors)
    assert "row_scale" in held
    for weight in weights[1:]:
        layer.load_state_dict({"weight": weight.data, "weight_scale": bits(weight.scale)}, strict=False)
        assert_product(layer(x), x, weight.T)
        assert (layer.weight.codes is held["codes"]) == (weight is weights[1])
    assert (held["row_scale"] == 255).all() and (bits(held["scales"]) == 255).all()  # so a graph gives NaN


@each_format
def test_experts_and_compilation(name):
    gate_up, down = four_bit((2, 64, 62), name), four_bit((2, 62, 32), name)
    layer, other = QuantizedExperts.from_scaled(gate_up, down), QuantizedExperts(2, 62, 32, recipe=name)
    other.load_state_dict(layer.state_dict())
    routed = randn(3, 62), torch.randint(2, (3, 1)), randn(3, 1)
    wanted = gb.moe(routed[0], gate_up, down, *routed[1:])
    assert other.recipe == name
    assert_same(torch.compile(other, fullgraph=True, backend="aot_eager")(*routed), wanted)


@each_format
def test_training_in_four_bits_raises(name):
    model = torch.nn.Linear(32, 32)
    for attempt in (
        lambda: gb.nn.convert(model, name),
        lambda: gb.nn.Linear(32, 32, recipe=name),
        lambda: gb.nn.Experts(2, 32, 32, recipe=name),
        lambda: gb.nn.functional.linear(randn(2, 32), model.weight, recipe=name),
    ):
        with pytest.raises(ValueError, match="four bits are for inference only"):
            attempt()
    assert type(model) is torch.nn.Linear


@each_format
@pytest.mark.parametrize(("save", "file"), [(save_file, "model.safetensors"), (torch.save, "state.pt")])
def test_a_state_dict_keeps_an_odd_length(tmp_path, name, save, file):
    layer, longer = (QuantizedLinear(k, 24, recipe=name) for k in (75, 76))
    save(layer.state_dict(), tmp_path / file)
    found = gb.checkpoint.read(tmp_path / file)
    assert set(found) == {"weight", "bias"}
    assert_same(values(found["weight"]), values(layer.weight.scaled))
    loaded = gb.checkpoint.load_into(torch.nn.Linear(75, 24), tmp_path / file)
    assert_same(values(loaded.weight.scaled), values(layer.weight.scaled))
    with pytest.raises(RuntimeError, match="weight_length is 75, and the layer's rows have 76"):
        longer.load_state_dict(layer.state_dict())
    save(layer.state_dict() | {"weight_length": torch.tensor(70)}, tmp_path / file)
    with pytest.raises(gb.CheckpointError, match="weight_length is 70; wanted 75 or 76"):
        gb.checkpoint.read(tmp_path / file)
