"""Checkpoints written with the safetensors library, from the dialects' descriptions."""

import json

import torch
from safetensors.torch import load_file, save_file

from support.operands import bits

FP8_BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def save(folder, tensors, settings=None, metadata=None, **config):
    folder.mkdir(exist_ok=True)
    save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, folder / "model.safetensors", metadata)
    if settings or config:
        (folder / "config.json").write_text(
            json.dumps(config | ({"quantization_config": settings} if settings else {}))
        )
    return folder


def save_shards(folder, shards, settings):
    save(folder, {}, settings).joinpath("model.safetensors").unlink()
    for name, tensors in shards.items():
        save_file(tensors, folder / name)
    places = {key: name for name, tensors in shards.items() for key in tensors}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def stored(folder):
    return {key: tensor for file in folder.glob("*.safetensors") for key, tensor in load_file(file).items()}


def settings_of(folder):
    return json.loads((folder / "config.json").read_text()).get("quantization_config")


def parts(weight, layer="a", scale="weight_scale"):
    return {f"{layer}.weight": weight.data, f"{layer}.{scale}": bits(weight.scale)}


def compressed(targets=("Linear",), inputs=True, **weights):
    """One of compressed-tensors' groups."""
    arguments = {"type": "float", "num_bits": 8, **weights}
    return {"targets": list(targets), "weights": arguments, "input_activations": arguments if inputs else None}


def compressed_tensors(*groups):
    named = {f"group_{index}": group for index, group in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": named}


def llama(**changes):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 50, "hidden_size": 192, "intermediate_size": 160, "num_attention_heads": 2}
    config = LlamaConfig(**sizes | {"num_hidden_layers": 1, "tie_word_embeddings": True} | changes)
    return LlamaForCausalLM(config).to(torch.bfloat16).eval()
