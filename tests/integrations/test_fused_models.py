"""transformers' own attention and MLPs share GEMMs, however the model came to be quantised."""

import copy

import pytest
from support.models import error, output, tiny
from support.oracle import assert_same

import gemm_backends as gb

pytestmark = [pytest.mark.xdist_group("writers"), pytest.mark.filterwarnings("ignore:transformers cannot load")]
SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}


def counted(gemms, model, device):
    found, inputs = gemms(lambda place: output(model, place), device)
    return found, len(inputs)


@pytest.mark.parametrize(("name", "changes"), [("llama", {"attention_bias": True}), ("qwen3", {"hidden_act": "gelu"})])
def test_a_layer_is_four_gemms(quick_gpu, gemms, tmp_path, load, name, changes):
    wide = tiny(name, **SIZES, **changes)
    wide.save_pretrained(tmp_path / "wide")
    model = load(tmp_path / "wide", "rowwise", activations="none", device_map=quick_gpu)
    found, count = counted(gemms, model, quick_gpu)
    assert count == 4
    model.save_pretrained(tmp_path / "fp8")
    blank = type(wide).from_pretrained(tmp_path / "wide", device_map=quick_gpu)
    for again in (load(tmp_path / "fp8", device_map=quick_gpu), gb.checkpoint.load_into(blank, tmp_path / "fp8")):
        same, count = counted(gemms, again, quick_gpu)
        assert_same(same, found)
        assert count == 4
    assert counted(gemms, gb.nn.unfuse(model), quick_gpu)[1] == 7
    assert error(found, output(gb.nn.dequantize(model).float(), quick_gpu)) < 0.02


def test_lora_on_one_sibling_and_its_merge(quick_gpu, gemms):
    from peft import LoraConfig, get_peft_model

    model = gb.nn.convert(tiny("llama", **SIZES).to(quick_gpu), "rowwise", inference=True, activations="none")
    before = output(model, quick_gpu)
    model = get_peft_model(model, LoraConfig(target_modules=["v_proj", "down_proj"], init_lora_weights=False))
    adapted, count = counted(gemms, model, quick_gpu)
    assert count == 6 and error(before, adapted) > 0.3
    with pytest.warns(UserWarning, match="merg"):
        merged, count = counted(gemms, model.merge_and_unload(), quick_gpu)
    assert count == 4 and error(merged, adapted) < 0.08


def test_an_offloaded_model_gives_the_bits_of_an_unfused_one(quick_gpu):
    import accelerate

    model = gb.nn.convert(tiny("llama", **SIZES).to(quick_gpu), "rowwise", inference=True)
    offloaded = accelerate.cpu_offload(copy.deepcopy(model), execution_device=quick_gpu)
    assert_same(output(offloaded, quick_gpu), output(gb.nn.unfuse(model), quick_gpu))
