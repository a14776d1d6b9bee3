"""`quantize` to four bits: the same bytes in torch and in Triton, and those of torchao and compressed-tensors."""

import importlib.util

import pytest
import torch
from support.four_bit import BLOCKS, assert_quantised
from support.operands import bits, relaid, uneven
from support.oracle import E2M1, E4M3, assert_same, values

import gemm_backends as gb
from gemm_backends._casts import quantize_torch

each_format = pytest.mark.parametrize("name", BLOCKS)


@each_format
def test_shapes_types_and_layouts(device, name):
    for shape, dtype in (((2, 20, 300), torch.bfloat16), ((3, 77), torch.float32), ((1, 1), torch.float16)):
        x = uneven(*shape, dtype=dtype, device=device)
        assert_quantised(gb.quantize(x, name), x, name)
    x = uneven(70, 96, device=device)
    assert_quantised(gb.quantize(relaid(x, "every_other"), (1, BLOCKS[name]), dtype=E2M1), x, name)
    assert_quantised(gb.quantize(x, name, dim=-2).T, x.T, name)
    for shape in ((0, 32), (4, 0), (0, 2, 5)):
        assert gb.quantize(torch.ones(shape, device=device), name).dequantize().shape == shape


@each_format
def test_ties_extremes_and_special_values(device, name):
    steps = torch.arange(-32, 32) / 4
    rows = [steps.clamp(-6, 6), steps, steps.clamp(-6, 6).nextafter(steps * 2), steps * 0, steps * 2.0**-130]
    x = torch.stack([*rows, steps, steps]).to(device)
    x[-1, 3], x[-1, 40], x[-2, 63] = torch.nan, torch.inf, -torch.inf
    for factor in (1, 2.0**124, 2.0**-125, 0):
        assert_quantised(gb.quantize(x * factor, name), x * factor, name)
    lost = gb.quantize(x, name).dequantize().isnan()
    assert int(lost.sum()) == 3 * BLOCKS[name] and lost[~x.isfinite()].all()
    options = ({"rounding": "floor"},) * 2 if name == "mxfp4" else ({"global_scale": 2.0**-9}, {"whole": 2.0**-9})
    assert_quantised(gb.quantize(x, name, **options[0]), x, name, **options[1])


@each_format
def test_given_maxima_and_scales(device, name):
    x = uneven(2, 5, 64, device=device)
    measured = gb.quantize(x, name)
    amax = x.unflatten(-1, (-1, BLOCKS[name])).abs().amax(-1)
    static = {"scale": measured.scale, "global_scale": measured.global_scale}
    assert_quantised(gb.quantize(x, name, amax=amax), x, name)
    assert_quantised(gb.quantize(x, name, **static), x, name)
    assert_same(values(gb.quantize(x * 1e30, name, **static)).abs(), values(_all_sixes(measured)))
    amax[0, 0, 0] = torch.nan
    assert int(gb.quantize(x, name, amax=amax).dequantize().isnan().sum()) == BLOCKS[name]
    if name == "nvfp4":  # under a scale of zero only zeros have a code
        x[0] = 0
        zeros = torch.zeros_like(bits(measured.scale)).view(E4M3)
        found = gb.quantize(x, name, scale=zeros, global_scale=1.0).dequantize()
        assert not found[0].any() and found[1].isnan().all()
        assert gb.quantize(x, name, global_scale=torch.zeros(2, device=device)).dequantize().isnan().all()


def _all_sixes(like):
    data = torch.full_like(bits(like.data), 0x77).view(E2M1)
    return gb.ScaledTensor(data, like.scale, like.block, global_scale=like.global_scale)


@each_format
def test_strips_and_an_untried_gpu_give_the_same_bytes(monkeypatch, emulate, name):
    x = uneven(3, 9, 70)
    monkeypatch.setattr(quantize_torch, "CPU_SLICE", 200)
    assert_quantised(gb.quantize(x, name), x, name)
    emulate("gfx942")
    assert_quantised(gb.quantize(x, name), x, name)


def test_torchao_gives_the_same_bytes(need):
    need(importlib.util.find_spec("torchao"), "the 'contracts' extra")
    from torchao.prototype.mx_formats import mx_tensor, nvfp4_tensor

    x = uneven(64, 512)
    for rounding, mode in (("up", "RCEIL"), ("floor", "FLOOR")):
        scale, data = mx_tensor.to_mx(x, E2M1, 32, mx_tensor.ScaleCalculationMode[mode])
        ours = gb.quantize(x, "mxfp4", rounding=rounding)
        assert torch.equal(bits(ours.data), bits(data)) and torch.equal(bits(ours.scale), bits(scale))
    whole = nvfp4_tensor.per_tensor_amax_to_scale(x.abs().max())
    (scale, data), ours = nvfp4_tensor.nvfp4_quantize(x, 16, whole), gb.quantize(x, "nvfp4")
    assert torch.equal(bits(ours.data), bits(data)) and torch.equal(bits(ours.scale), bits(scale))
    assert float(ours.global_scale) == float(whole)


@each_format
def test_compressed_tensors_gives_the_same_codes_under_the_same_scales(need, name):
    need(importlib.util.find_spec("compressed_tensors"), "the 'contracts' extra")
    from compressed_tensors.compressors.nvfp4.helpers import quantize_and_pack_fp4

    x = torch.randn(64, 256)
    ours = gb.quantize(x, name)
    whole = None if ours.global_scale is None else 1 / ours.global_scale.view(1)
    data = quantize_and_pack_fp4(x, ours.scale.float(), global_scale=whole, zero_point=None, group_size=BLOCKS[name])
    assert_same(
        values(gb.ScaledTensor(data.view(E2M1), ours.scale, name, global_scale=ours.global_scale)), values(ours)
    )


@each_format
def test_it_compiles(name):
    x = uneven(4, 65)
    assert_quantised(torch.compile(lambda x: gb.quantize(x, name), fullgraph=True, backend="aot_eager")(x), x, name)


@pytest.mark.parametrize(
    ("scaling", "options", "message"),
    [
        ("mxfp4", {"dtype": E4M3}, "dtype is torch.float8_e4m3fn"),
        ("rowwise", {"dtype": E2M1}, r"wanted one of \['mxfp4', 'nvfp4'\]"),
        ("mxfp4", {"scale_dtype": torch.float32}, "scale_dtype is"),
        ("mxfp4", {"global_scale": 1.0}, "'nvfp4' only"),
        ("mxfp8", {"global_scale": 1.0}, "'nvfp4' only"),
        ("nvfp4", {"global_scale": 0.0}, "positive"),
        ("nvfp4", {"rounding": "floor"}, "E8M0 scales only"),
        ("nvfp4", {"scale": torch.ones(2, 2).to(E4M3)}, "global_scale is missing"),
        ("nvfp4", {"amax": torch.ones(())}, "amax has shape"),
    ],
)
def test_bad_arguments(scaling, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gb.quantize(torch.ones(2, 32), scaling, **options)


def test_a_pair_alone_still_means_fp8():
    tensor = gb.quantize(torch.ones(2, 32), (1, 16))
    assert (tensor.dtype, tensor.scale.dtype, tensor.global_scale) == (E4M3, torch.float32, None)


def test_a_negative_scale_makes_its_block_nan(device):
    scale = torch.tensor([[1.0, -1.0, 2.0]]).to(torch.float8_e4m3fn).to(device)
    found = gb.quantize(torch.full((1, 48), 2.0, device=device), "nvfp4", scale=scale, global_scale=1.0).dequantize()
    assert found[0, 16:32].isnan().all() and (found[0, :16] == 2).all() and (found[0, 32:] == 2).all()
