"""Tiny models of transformers', whose sizes end in short blocks, and their outputs."""

import torch

_TEXT = {"vocab_size": 96, "hidden_size": 192, "intermediate_size": 320, "num_hidden_layers": 2}
_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}
_WHOLE = {"hidden_size": 128, "intermediate_size": 256, "moe_intermediate_size": 128, "num_experts_per_tok": 4}
_VISION = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}

# The class, and its config. Every expert is active, so that no rounding can change a token's route.
MODELS = {
    "llama": ("LlamaForCausalLM", _TEXT | _HEADS),
    "gemma3": (
        "Gemma3ForConditionalGeneration",
        {
            "text_config": _TEXT | _HEADS | {"head_dim": 64},
            "vision_config": _VISION | {"intermediate_size": 80},
            "mm_tokens_per_image": 4,
            "image_token_index": 95,
        },
    ),
    "gpt_neox": ("GPTNeoXForCausalLM", _TEXT | {"num_attention_heads": 2}),
    "t5": (
        "T5ForConditionalGeneration",
        {"vocab_size": 96, "d_model": 192, "d_kv": 64, "d_ff": 256, "num_layers": 1, "num_heads": 2}
        | {"decoder_start_token_id": 0},
    ),
    "deepseek_v3": (
        "DeepseekV3ForCausalLM",
        _TEXT
        | _HEADS
        | _WHOLE
        | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
        | {"q_lora_rank": 128, "kv_lora_rank": 128, "qk_rope_head_dim": 64, "qk_nope_head_dim": 64, "v_head_dim": 64},
    ),
    "qwen3_moe": ("Qwen3MoeForCausalLM", _TEXT | _HEADS | _WHOLE | {"num_experts": 4, "moe_intermediate_size": 192}),
    "sam": (
        "SamModel",
        {
            "vision_config": _VISION
            | {"output_channels": 64, "mlp_dim": 128, "global_attn_indexes": [0], "num_pos_feats": 32}
            | {"initializer_range": 0.02},
            "prompt_encoder_config": {"hidden_size": 64, "image_size": 32, "patch_size": 8},
            "mask_decoder_config": {"hidden_size": 64, "mlp_dim": 128, "num_attention_heads": 2},
        },
    ),
}
_ONE = _TEXT | _HEADS | {"num_hidden_layers": 1}
_ALL_ACTIVE = {"hidden_size": 128, "head_dim": 64, "num_local_experts": 3, "num_experts_per_tok": 3}
# For the hosts' tests alone.
MORE_MODELS = {
    "qwen3": ("Qwen3ForCausalLM", _ONE | {"head_dim": 64, "tie_word_embeddings": True}),
    "falcon": (
        "FalconForCausalLM",
        {"vocab_size": 96, "hidden_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2, "bias": True},
    ),
    "mixtral": ("MixtralForCausalLM", _ONE | _ALL_ACTIVE | {"intermediate_size": 128}),
    "gpt_oss": ("GptOssForCausalLM", _ONE | _ALL_ACTIVE | {"intermediate_size": 192, "initializer_range": 0.05}),
}


def tiny(name, dtype=torch.bfloat16, **changes):
    import transformers

    kind, sizes = (MODELS | MORE_MODELS)[name]
    kind = getattr(transformers, kind)
    model = kind(kind.config_class(**sizes | changes)).to(dtype).eval()
    for key, parameter in model.named_parameters():
        if key.endswith("_proj_bias"):  # which start as zeros, in any order
            torch.nn.init.normal_(parameter, std=0.5)
    return model


@torch.no_grad()
def output(model, device="cpu"):
    """For the same input every time."""
    seeded, name = torch.Generator().manual_seed(0), model.config.model_type
    tokens, image = torch.randint(3, 90, (2, 12), generator=seeded), torch.randn(2, 3, 32, 32, generator=seeded)
    tokens, image = tokens.to(device), image.to(device)
    if name == "sam":
        return model(image.to(model.dtype), torch.full((2, 1, 1, 2), 9.0, dtype=model.dtype)).pred_masks.float()
    if name == "gemma3":
        tokens[:, 1:5] = 95
        return model(tokens, image.to(model.dtype)).logits.float()
    return model(tokens, **{"decoder_input_ids": tokens} if name == "t5" else {}).logits.float()


def model_folder(folder):
    """With a tokenizer, for the examples."""
    import tokenizers
    import transformers

    tiny("qwen3", hidden_size=64, intermediate_size=64).save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "the": 1, "of": 2}, unk_token="?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return folder


def flux(dtype=torch.bfloat16):
    from diffusers import FluxTransformer2DModel

    sizes = {"attention_head_dim": 32, "num_attention_heads": 3, "joint_attention_dim": 16, "pooled_projection_dim": 16}
    model = FluxTransformer2DModel(1, 8, num_layers=1, num_single_layers=1, axes_dims_rope=(8, 12, 12), **sizes)
    return torch.nn.Module.to(model, dtype).eval()


@torch.no_grad()
def flux_output(model, device="cpu"):
    seeded = torch.Generator().manual_seed(0)
    shapes = ((1, 6, 8), (1, 4, 16), (1, 16), (1,), (6, 3), (4, 3))
    return model(*(torch.randn(shape, generator=seeded).to(device, model.dtype) for shape in shapes)).sample.float()


def error(found, wanted):
    return float((found - wanted).norm() / wanted.norm())


def load_stock(kind, folder):
    """Asserts that transformers found a place for every tensor, and a tensor for every place."""
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def quantised_layers(model):
    import gemm_backends as gb

    kinds = (gb.nn.QuantizedLinear, gb.nn.QuantizedExperts)
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, kinds)}


def assert_same_state(found, wanted):
    """Bit for bit, of two models."""
    found, wanted = found.state_dict(), wanted.state_dict()
    assert found.keys() == wanted.keys()
    for key, tensor in wanted.items():
        assert (found[key].dtype, found[key].shape) == (tensor.dtype, tensor.shape), key
        assert torch.equal(*(each.flatten().contiguous().view(torch.uint8) for each in (found[key], tensor))), key
