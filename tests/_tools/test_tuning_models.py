"""Which products `tune` finds in a checkpoint, and its search of the portable tiles."""

import json

import pytest
import torch
from support.checkpoints import parts, save
from support.groups import assert_grouped, ends, stacked_pair
from support.operands import randn

import gemm_backends as gb
from gemm_backends._engine import registry, tuning
from gemm_backends._engine.gemm import Gemm
from gemm_backends._runtime import cache, probe
from gemm_backends._spec.errors import CheckpointError
from gemm_backends._tools.bench import timing
from gemm_backends._tools.tune_model import model_jobs
from gemm_backends.backends._triton.portable import Portable

BLOCKWISE = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMM_BACKENDS_TUNING", str(tmp_path / "tuning.json"))
    cache.clear_all()
    yield tmp_path / "tuning.json"
    cache.clear_all()


def quantised(folder, **config):
    shapes = {"attn.q_proj": (48, 32), "attn.k_proj": (16, 32), "attn.v_proj": (16, 32), "shared_experts.w2": (32, 8)}
    for expert in range(3):
        shapes |= {f"mlp.experts.{expert}.{name}_proj": (16, 32) for name in ("gate", "up")}
        shapes[f"mlp.experts.{expert}.down_proj"] = (32, 16)
    tensors = {"lm_head.weight": randn(100, 32), "attn.q_proj.bias": randn(48)}
    for name, shape in shapes.items():
        tensors |= parts(gb.quantize(randn(*shape), "128x128"), name, "weight_scale_inv")
    save(folder, tensors, BLOCKWISE, **config)
    return folder


def test_the_command_tunes_a_checkpoints_layers_in_their_own_recipe(command, tmp_path, file):
    folder = quantised(tmp_path / "model", num_experts_per_tok=2)
    status, output = command(f"tune --model {folder} --rows 5 --device cpu --json")
    found = {(tuple(each["shape"]), each["groups"], each["recipe"]) for each in json.loads(output)["results"]}
    dense = {((5, n, k), None, "blockwise") for n, k in ((48, 32), (16, 32), (80, 32), (32, 8))}
    assert status == 0 and found == dense | {((10, 32, 32), 3, "blockwise"), ((10, 32, 16), 3, "blockwise")}
    (winners,) = json.loads(file.read_text())["cards"].values()
    assert {key.partition(",")[0] for key in winners if "bias" in key} == {"5x48x32", "5x80x32"}


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        for name in ("q_proj", "k_proj", "v_proj"):
            setattr(self, name, torch.nn.Linear(32, 16, bias=False))

    def forward(self, x):
        q = self.q_proj(x)
        k = self.k_proj(x)
        v = self.v_proj(x)
        return torch.cat([q * k, v], -1)


class Mlp(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_proj, self.up_proj = (torch.nn.Linear(32, 64, bias=False) for _ in range(2))
        self.down_proj, self.act = torch.nn.Linear(64, 32, bias=False), torch.nn.SiLU()

    def forward(self, x):
        return self.down_proj(self.act(self.gate_proj(x)) * self.up_proj(x))


def test_a_converted_model_finds_a_winner_for_each_of_its_gemms(emulate, monkeypatch, tmp_path):
    emulate("sm_80", triton=False)
    model = torch.nn.Sequential(Block(), Mlp()).bfloat16()
    save(tmp_path / "model", model.state_dict())
    assert not any(each.wrong for each in gb.tune(model=tmp_path / "model", rows=[3], recipes="tensorwise"))
    model, bound, bind = gb.nn.convert(model, "tensorwise", inference=True), [], Gemm.bind_plan
    monkeypatch.setattr(Gemm, "bind_plan", lambda self, *given: bound.append(self) or bind(self, *given))
    with torch.no_grad():
        model(randn(3, 32, dtype=torch.bfloat16))
    assert [(gemm.problem.n, gemm.problem.epilogue.gate) for gemm in bound] == [(48, None), (128, "silu"), (32, None)]
    assert all(gemm.tuned for gemm in bound)


def test_granites_experts_are_found_and_unplaced_ones_are_named(tmp_path):
    shapes = {"block_sparse_moe.input_linear": (4, 48, 32), "block_sparse_moe.output_linear": (4, 32, 24)}
    tensors = {f"{name}.weight": randn(*shape) for name, shape in shapes.items()} | {"b.experts.fc": randn(4, 8, 8)}
    save(tmp_path, tensors, num_experts_per_tok=2)
    with pytest.warns(UserWarning, match="passes over b.experts"):
        assert [tuple(job.size) for job in model_jobs(tmp_path, [7], ["rowwise"])] == [(7, 2, 4, 32, 24)]


def test_a_tile_that_fails_its_first_use_check_is_listed_as_wrong(emulate, overlay, monkeypatch):
    emulate("gfx90a"), overlay("tiles: {modest: {entries: [{m: 16, n: 32, warps: 2, stages: 2}]}}")
    monkeypatch.setattr(Portable, "_mistake", lambda self, *_: "an error of 1" if self.tile.stages == 3 else None)
    (found,) = gb.tune([(2, 16, 16)], "rowwise", groups=1)
    assert [title.split()[6] for title in found.wrong] == ["3"]


def test_a_wide_checkpoint_gives_the_layers_that_would_be_quantised(tmp_path):
    tensors = {
        "embed_tokens.weight": randn(100, 32),
        "lm_head.weight": randn(100, 32),
        "layers.0.o_proj.weight": randn(32, 48),
        "layers.0.experts.gate_up_proj": randn(4, 32, 48),
        "layers.0.experts.down_proj": randn(4, 24, 32),  # as [K, N]
        "layers.0.experts.down_proj_bias": randn(4, 32),
    }
    save(tmp_path, tensors, model_type="gpt_oss", text_config={"hidden_size": 32, "experts_per_token": 2})
    jobs = {(tuple(job.size), *job[1:4]) for job in model_jobs(tmp_path, [7], ["mxfp8"])}
    assert jobs == {((7, 32, 48), "mxfp8", False, None), ((7, 2, 4, 32, 24), "mxfp8", True, "gpt_oss")}


def test_what_cannot_be_tuned_is_refused_before_any_timing(tmp_path, file):
    with pytest.raises(CheckpointError, match=r"3 experts, and its config gives None .* wanted num_experts_per_tok"):
        gb.tune(model=quantised(tmp_path / "no top k"))
    save(tmp_path / "empty", {"norm.weight": randn(8)})
    with pytest.raises(CheckpointError, match="no linear or expert layer"):
        gb.tune([(1, 16, 16)], model=tmp_path / "empty")
    for options in ({"rows": [4]}, {"rows": [0], "model": tmp_path}, {"rows": 4, "model": tmp_path}):
        with pytest.raises(ValueError, match="rows is"):
            gb.tune(**options)
    assert not file.exists()


def test_a_portable_tile_that_wins_is_used_and_one_that_is_gone_is_not(any_gpu, overlay, monkeypatch, file):
    def limits(entries):
        own = f"{{source: assumed, entries: [{entries}]}}"
        architecture = probe.describe(any_gpu).architecture
        overlay(f"tiles: {{own: {own}}}\narchitectures: {{{architecture}: {{tiles: own, hopper_kernels: false}}}}")

    def tile():
        plan = gb.explain_grouped_matmul(a, w.T, offsets)
        return registry.backends()["triton"].portable(plan.route, plan.adapted, probe.describe(any_gpu)).tile

    def times(calls, *_, **__):
        return {title: 1e-6 if " 32 64 128 4 2 2 " in title else 2e-6 for title in calls}

    usual = "{m: 16, n: 64, warps: 4, stages: 2}"
    limits(f"{usual}, {{m: 32, n: 64, warps: 4, stages: 2, max_rows: 1}}")
    monkeypatch.setattr(timing, "time_candidates", times)
    a, given = stacked_pair(4, 2, 16, 1024, "rowwise", any_gpu)
    w, offsets = gb.prepare(given), ends([1, 3], any_gpu)
    assert (tile().m, tile().splits) == (16, 1)
    (found,) = gb.tune([(4, 16, 1024)], "rowwise", groups=2, device=any_gpu)
    assert found.candidates > 4 and not found.wrong and (tile().m, tile().splits) == (32, 2)
    assert_grouped(gb.grouped_matmul(a, w.T, offsets), a, given, offsets)

    limits(usual)
    tuning._remembered.cache_clear()
    assert "tuning file" not in str(gb.explain_grouped_matmul(a, w.T, offsets))
    assert_grouped(gb.grouped_matmul(a, w.T, offsets, out_dtype=torch.bfloat16), a, given, offsets)
