"""transformers' loader: quantising as it loads, and running a quantised checkpoint as it is stored."""

import copy
import json
import pickle

import pytest
import torch
from safetensors.torch import save_file
from support.checkpoints import settings_of, stored
from support.layers import rounded
from support.models import assert_same_state, error, load_stock, output, quantised_layers, tiny
from support.oracle import E4M3, E5M2, assert_same

import gemm_backends as gb

pytestmark = [pytest.mark.xdist_group("writers"), pytest.mark.filterwarnings("ignore:transformers cannot load")]


def saved(name, folder, **changes):
    model = tiny(name, **changes)
    model.save_pretrained(folder)
    return model


def wide_twin(model, folder):
    """Loaded as `model` was, since a load leaves buffers in float32."""
    return type(model).from_pretrained(folder)


@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        ("llama", "blockwise"),
        ("qwen3", "mxfp8"),
        ("gemma3", "rowwise"),
        ("gpt_neox", "tensorwise"),
        ("t5", "blockwise"),
        ("falcon", "rowwise"),  # whose layers are of a subclass
        ("qwen3_moe", "blockwise"),  # whose gate and up end within a block
        ("mixtral", "tensorwise"),
        ("mixtral", "mxfp8"),
        ("deepseek_v3", "blockwise"),
        ("gpt_oss", "blockwise"),
        ("gpt_oss", "mxfp8"),
    ],
)
def test_a_model_loads_quantised_saves_and_loads_again(tmp_path, load, name, recipe):
    from gemm_backends.integrations.transformers import GemmBackendsConfig

    kind = type(saved(name, tmp_path / "wide"))
    wide = kind.from_pretrained(tmp_path / "wide")
    model, report = kind.from_pretrained(
        tmp_path / "wide", quantization_config=GemmBackendsConfig(recipe), output_loading_info=True
    )
    assert not any(report.values())
    assert 0 < error(output(model), output(wide)) < 0.1
    assert_same_state(model, gb.nn.convert(wide, recipe, inference=True))
    outer = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
    inner = [each for each in model.parameters() if each not in outer]
    assert sum(w.numel() for w in inner if isinstance(w, gb.nn.QuantizedWeight)) > 0.9 * sum(w.numel() for w in inner)

    model.save_pretrained(tmp_path / "fp8")
    again, report = load(tmp_path / "fp8", model_class=kind, output_loading_info=True)
    assert not any(report.values())
    assert_same_state(again, model)
    assert_same(output(again), output(model))


def test_generating_and_the_footprint(tmp_path, load):
    wide = tiny("qwen3")
    wide.generation_config.max_new_tokens = wide.generation_config.min_new_tokens = 3
    wide.save_pretrained(tmp_path, max_shard_size="200KB")
    model = load(tmp_path, "rowwise", skip=["down_proj", "*.k_*"], activations="none", backend="reference")
    layers = quantised_layers(model)
    assert {name.rpartition(".")[2] for name in layers} == {"q_proj", "v_proj", "o_proj", "gate_proj", "up_proj"}
    for name, layer in layers.items():
        assert (layer.activations, layer.backend) == ("none", "reference")
        assert_same(layer.weight.dequantize(), rounded(wide.get_submodule(name).weight, "rowwise").float())
    assert model.lm_head.weight is model.model.embed_tokens.weight and model.dtype == torch.bfloat16
    saving = sum(layer.weight.numel() - 4 * layer.out_features for layer in layers.values())
    assert wide_twin(wide, tmp_path).get_memory_footprint() - model.get_memory_footprint() == saving
    tokens = torch.tensor([[5, 6, 7]])
    assert model.generate(tokens).shape == (1, 6)
    assert_same(output(pickle.loads(pickle.dumps(copy.deepcopy(model)))), output(model))


def test_a_static_cache_under_torch_compile(tmp_path, load):
    saved("mixtral", tmp_path)
    model, tokens = load(tmp_path, "blockwise"), torch.tensor([[5, 6, 7]])
    options = {"max_new_tokens": 2, "min_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    wanted = model.generate(tokens, cache_implementation="static", **options)
    model.forward = torch.compile(model.forward, fullgraph=True, backend="eager")
    assert_same(model.generate(tokens, cache_implementation="static", **options).logits[1], wanted.logits[1])


@pytest.mark.parametrize("dialect", ["static fp8", "modelopt", "fbgemm", "no config"])
def test_other_producers_checkpoints_run_as_they_are_stored(tmp_path, load, dialect):
    """Mixtral's experts are stored one by one, under names that the loader changes."""
    saved("mixtral", tmp_path)
    state, values = stored(tmp_path), {}
    for key in [key for key in state if key.endswith(("proj.weight", "w1.weight", "w2.weight", "w3.weight"))]:
        wide = state[key].float()
        scale = (wide.abs().amax(1, keepdim=True) if dialect == "fbgemm" else wide.abs().max()) / 400
        state[key], state[f"{key}_scale"] = (wide / scale).to(E4M3), scale
        values[key] = state[key].float() * scale
        if dialect == "static fp8":
            state[key.replace("weight", "input_scale")] = torch.tensor(0.03125)
    save_file(state, tmp_path / "model.safetensors")
    config = json.loads((tmp_path / "config.json").read_text())
    settings = {"static fp8": {"quant_method": "fp8"}, "fbgemm": {"quant_method": "fbgemm_fp8"}}.get(dialect)
    (tmp_path / "config.json").write_text(json.dumps(config | ({"quantization_config": settings} if settings else {})))
    if dialect == "modelopt":
        (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    if settings:
        with pytest.warns(UserWarning, match="loses its inputs' static scale or bound"):
            model = load(tmp_path)
    else:
        model = load(tmp_path)

    block, first = model.model.layers[0], "model.layers.0."
    assert_same(block.self_attn.q_proj.weight.dequantize(), values[f"{first}self_attn.q_proj.weight"])
    assert block.self_attn.q_proj.input_scale == (0.03125 if dialect == "static fp8" else None)
    assert block.self_attn.q_proj.input_scale_ub == (1200 if dialect == "fbgemm" else None)
    gate, down, up = (values[f"{first}block_sparse_moe.experts.2.w{number}.weight"] for number in "123")
    assert_same(block.mlp.experts.gate_up_proj.dequantize()[2], torch.cat([gate, up]))
    assert_same(block.mlp.experts.down_proj.dequantize()[2], down)
    assert error(output(model), output(gb.nn.dequantize(copy.deepcopy(model)))) < 0.1


def test_a_stored_weight_that_no_layer_of_ours_takes_is_held_as_its_values(tmp_path, load):
    saved("llama", tmp_path)
    state, table = stored(tmp_path), gb.quantize(torch.randn(96, 192), "rowwise", dtype=E5M2)
    state |= {"model.embed_tokens.weight": table.data, "model.embed_tokens.weight_scale": table.scale}
    save_file(state, tmp_path / "model.safetensors")
    with pytest.warns(UserWarning, match=r"embed_tokens\.weight is held as its values"):
        model = load(tmp_path, dtype=torch.float32)
    assert_same(model.model.embed_tokens.weight, table.data.float() * table.scale)


def test_weights_that_went_as_values_come_back_quantised(tmp_path, load):
    """The experts need the fp8 dialect, in which transformers cannot load the other layers' short blocks."""
    model = gb.nn.convert(tiny("mixtral", head_dim=96, intermediate_size=256), "blockwise", inference=True)
    with pytest.warns(UserWarning, match="go as float32"):
        model.save_pretrained(tmp_path)
    assert error(output(load_stock(type(model), tmp_path)), output(model)) < 0.1
    assert_same_state(load(tmp_path), model)


def test_experts_that_transformers_would_misread_make_it_raise(tmp_path):
    model = gb.nn.convert(tiny("gpt_oss"), "rowwise", inference=True)
    with pytest.warns(UserWarning, match="only gemm_backends.integrations.transformers.from_pretrained loads"):
        model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="load this with gemm_backends"):
        type(model).from_pretrained(tmp_path)


def test_what_cannot_be_done(tmp_path, load):
    from gemm_backends.integrations.transformers import GemmBackendsConfig

    gb.nn.convert(saved("qwen3", tmp_path / "wide"), "mxfp8", inference=True).save_pretrained(tmp_path / "fp8")
    for folder, options, message in [
        ("wide", {}, "no quantised weights; wanted a recipe"),
        ("wide", {"recipe": "fp8"}, "recipe is 'fp8'"),
        ("wide", {"recipe": "mxfp8", "skip": ["mpl"]}, "skip is 'mpl', which matches no"),
        ("fp8", {"recipe": "blockwise"}, "would be rounded again"),
        ("fp8", {"skip": "mlp"}, "already quantised"),
    ]:
        with pytest.raises(ValueError, match=message):
            load(tmp_path / folder, **options)
    for folder in ("wide", "fp8"):
        with pytest.raises(gb.CheckpointError, match=r"mlp\.down_proj\.weight .*shape"):
            load(tmp_path / folder, "mxfp8", intermediate_size=64)
    config = GemmBackendsConfig("mxfp8", activations=(1, 64), skip=("mlp",))
    assert GemmBackendsConfig.from_dict(json.loads(config.to_json_string())) == config


def test_dequantising_gives_a_model_that_saves_wide(tmp_path, load):
    wide = saved("gpt_oss", tmp_path)
    model = load(tmp_path, "blockwise")
    wanted = output(model)
    model.dequantize().save_pretrained(tmp_path / "back")
    assert list(map(type, model.modules())) == list(map(type, wide.modules())) and not model.is_quantized
    assert settings_of(tmp_path / "back") is None
    assert error(output(load_stock(type(wide), tmp_path / "back")), wanted) < 0.1


@pytest.mark.parametrize("name", ["qwen3", "gemma3"])
def test_saving_a_models_config_leaves_its_folder_whole(tmp_path, load, name):
    model = gb.nn.convert(tiny(name), "rowwise", inference=True)
    gb.checkpoint.save(model, tmp_path)
    model.config.save_pretrained(tmp_path)
    load(tmp_path).config.save_pretrained(tmp_path)
    assert_same_state(load(tmp_path), model)


def test_falcons_own_layers_are_remembered(tmp_path, command):
    """transformers' fp8 loader would leave them as they are, with codes for values."""
    model = saved("falcon", tmp_path / "wide")
    classes = list(map(type, model.modules()))
    gb.nn.convert(gb.nn.convert(model, "blockwise"), "blockwise", inference=True).save_pretrained(tmp_path / "saved")
    assert command(f"convert {tmp_path / 'wide'} {tmp_path / 'converted'} --recipe blockwise")[0] == 0
    for folder in ("saved", "converted"):
        config = json.loads((tmp_path / folder / "config.json").read_text())
        assert config["quantization_config"]["quant_method"] == "compressed-tensors"
    assert list(map(type, gb.nn.dequantize(model).modules())) == classes
