"""The command line and the example."""

import json
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

import gemm_backends as gb
from gemm_backends._tools.bench import gemm
from gemm_backends._tools.bench.accuracy import row_error


def test_info(command):
    status, text = command("info --device sm_90 --json")
    report = json.loads(text)
    assert (status, report["card"]["fp8_tflops"], report["versions"]["cublaslt"]) == (0, 1979, "13.1.0")
    assert report["recipes"]["mxfp8"]["runs_on"] == ["hopper", "rebase", "widen", "triton", "reference"]
    assert "no: it needs a GPU" in command("info --device cpu")[1]


def test_explain(command):
    report = json.loads(command("explain 17 15 1368 rowwise --device sm_90 --backend cublaslt --json")[1])
    assert (report["backend"], report["padded_shape"]) == ("cublaslt", [17, 16, 1376])
    status, text = command("explain 4096 4096 4096 1x128,1xall --device sm_90 --backend cublaslt --b-dtype float8_e5m2")
    assert status == 0 and "cublaslt (1x128_1x128)" in text and "float8_e5m2 with rowwise" in text


def test_bench_reports_consistent_figures_and_plots_them(command, tmp_path):
    status, text = command(f"bench --shape 16x64x512 --json --plot {tmp_path / 'speed.png'}")
    rows = json.loads(text)["results"]
    assert status == 0 and [row["recipe"] for row in rows] == ["tensorwise", "rowwise", "blockwise", "mxfp8"]
    for row in rows:
        assert row["correct"] and 0 < row["error"] < 2**-8
        assert row["tflops"] == pytest.approx(2 * 16 * 64 * 512 / row["us"] / 1e6)
        assert row["over_bf16"] == pytest.approx(row["bf16_us"] / row["us"])
    assert (tmp_path / "speed.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_bench_says_when_it_has_no_gpu(command):
    status, text = command("bench --recipe mxfp8")
    assert status == 0 and "No GPU was found, so this runs small sizes on the CPU" in text and "17x15x1368" in text


def test_bench_fails_on_a_wrong_result(command, monkeypatch):
    monkeypatch.setattr(gemm, "matmul", lambda *pair, right=gb.matmul, **options: right(*pair, **options) * 1.01)
    status, text = command("bench --shape 4x16x64 --recipe rowwise --device cpu")
    assert status == 1 and "WRONG RESULT" in text


def test_bench_and_explain_know_groups(command, monkeypatch):
    line = "--groups 128 --device sm_90 --backend hopper --json"
    report = json.loads(command(f"explain 8 1536 2048 blockwise {line}")[1])
    assert (report["groups"], report["route"]) == (128, "decode")

    line = "bench --shape 48x32x256 --groups 3 --recipe rowwise --device cpu"
    status, text = command(f"{line} --json")
    (row,) = json.loads(text)["results"]
    assert (status, row["groups"], row["correct"]) == (0, 3, True)

    def one_row_late(a, b, offsets, right=gb.grouped_matmul, **options):
        return right(a, b, offsets - (offsets == 32).int(), **options)

    monkeypatch.setattr(gemm, "grouped_matmul", one_row_late)
    status, text = command(line)
    assert status == 1 and "48x32x256 in 3" in text and "WRONG RESULT" in text


def test_the_benchmarks_error_measure():
    a, weight = torch.tensor([[3.0, 4.0]]).double(), torch.tensor([[4.0, -3.0]]).double()
    assert row_error(torch.tensor([[1.0]]), a, weight) == pytest.approx(1 / (12 * 2**0.5))
    assert row_error(torch.tensor([[torch.nan]]), a, weight) == torch.inf


@pytest.mark.parametrize(
    "line, message",
    [
        ("bench --shape 16x256", "--shape is '16x256'"),
        ("bench --shape 0x8x8", "three positive sizes"),
        ("bench --recipe fp4", "--recipe is 'fp4'"),
        ("bench --groups 4", "no --shape is given"),
        ("bench --suite grouped --groups 4", "or no --groups"),
        ("explain 8 8 8 rowwise --groups -1", "groups is -1"),
        ("bench --suite huge", "--suite is 'huge'"),
        ("bench --shape 1x8x16 --precision best", "precision is 'best'"),
        ("bench --plot speed.doc", "ends in .png"),
        ("bench --plot no/such/folder.png", "does not exist"),
        ("explain 1 1 1 mxfp8 --device sm_90 --backend cublaslt --precision exact", "cannot run"),
        ("explain 1 1 1 mxfp8 --out-dtype int8", "--out-dtype is 'int8'"),
        ("bench --device sm_90", "wanted a device to run on"),
        ("bench --shape 1000000x1000000x100000000 --device cpu", "does not fit in memory"),
        ("explain 4000000000 4000000000 1 rowwise", "fewer than 2^60"),
        ("explain 1 1 1 1x32,rows", "a scaling is 'rows'"),
        ("selftest --device gfx950", "wanted a device to run on"),
        ("selftest --device cpu --output no/such/report.json", "cannot be written"),
        ("tune --shape 16x256", "--shape is '16x256'"),
        ("tune --shape 1x8x16 --recipe fp4", "--recipe is 'fp4'"),
        ("tune --shape 1x8x16 --device cpu", "cannot be written"),
        ("explain --moe 16x256x512 rowwise", "wanted five positive sizes"),
        ("explain --moe 1x1x1x1x1 fp6", "recipe is 'fp6'"),
        ("explain --moe 1x1x1x1x1 rowwise --groups 2", "--groups is given with --moe"),
        ("explain --moe 4000000000x8x8x8x8 rowwise", "too large"),
        ("explain 8 8 8 rowwise --gate relu", "--gate is 'relu'"),
        ("bench --moe 16x128x8x64x64", "128 of 8 experts"),
        ("bench --moe 16x8x4000x1000000x1000000", "the layer 16x8x4000x1000000x1000000 does not fit"),
        ("tune", "wanted a --shape, a --moe or a --model"),
        ("tune --moe 1x1x1x8x8 --groups 2", "no --shape is given"),
        ("tune --shape 8x8x8 --gate gelu", "no --moe is given"),
        ("info --device tpu", "device is 'tpu'"),
    ],
)
def test_a_mistake_is_one_line(command, line, message):
    status, _ = command(line)
    assert status.startswith("error: ") and message in status and "\n" not in status


def test_the_example_on_a_local_model_folder(tmp_path, monkeypatch, capsys):
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    sizes = {"hidden_size": 48, "intermediate_size": 72, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=4, **sizes)).save_pretrained(tmp_path)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "the": 1, "of": 2}, unk_token="?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)

    monkeypatch.setattr(sys, "argv", ["model_layers.py", str(tmp_path), "--layers", "2"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "model_layers.py"), run_name="__main__")
    lines = [line.replace(",", "").split() for line in capsys.readouterr().out.splitlines() if " error " in line]
    assert len(lines) == 8
    assert all(0.01 < float(line[3]) < 0.08 and float(line[-1]) < 1e-3 for line in lines)


def test_the_example_of_an_expert_layer(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["expert_layer.py", "--tokens", "9", "--width", "256", "--hidden", "144"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "expert_layer.py"), run_name="__main__")
    errors = re.findall(r"(\S+)% from BF16", capsys.readouterr().out)
    assert len(errors) == 4 and all(1 < float(error) < 12 for error in errors)


def test_selftest_on_the_cpu(command, tmp_path):
    status, text = command(f"selftest --device cpu --output {tmp_path / 'report.json'}")
    report = json.loads((tmp_path / "report.json").read_text())
    assert (status, report["failed"], report["ok"], report["stopped_in"]) == (0, 0, 65, None)
    assert "says nothing of any GPU" in text and list(tmp_path.iterdir()) == [tmp_path / "report.json"]


def selftest_results(command, folder):
    status, text = command(f"selftest --device cpu --json --output {folder / 'report.json'}")
    return status, {(r["group"], r["name"]): (r["status"], r["detail"]) for r in json.loads(text)["results"]}


@pytest.mark.parametrize("architecture", ["sm_90", "sm_100", "gfx942", "gfx950"])
def test_selftest_finds_the_limits_true_of_the_stand_ins(command, tmp_path, emulate, architecture):
    machine = emulate(architecture, triton=False)
    status, results = selftest_results(command, tmp_path)
    if architecture == "gfx950":
        for name in ("mxfp8", "mxfp4", "mxfp8_mxfp4"):
            assert results.pop(("beyond the limits", f"{name}: bfloat16 output"))[1].endswith("too small")
    assert status == 0 and {status for status, _ in results.values()} == {"ok"}
    assert (machine.library, "tensorwise: decode, prepared") in results
    if architecture == "gfx950":
        assert results["beyond the limits", "mxfp8: K = 704"] == ("ok", "refused")


def test_selftest_reports_limits_that_are_too_loose_or_too_strict(command, tmp_path, emulate, overlay):
    emulate("gfx950", triton=False)
    products = "{mxfp8: {multiples: {k: 32}}, tensorwise: {multiples: {n: 16}}}"
    overlay(f"libraries: {{hipblaslt: {{targets: {{gfx950: {{products: {products}}}}}}}}}")
    status, results = selftest_results(command, tmp_path)
    assert status == 1 and results["within the limits", "mxfp8: M x N x K = 16 x 16 x 32"] == ("failed", "refused")
    assert results["beyond the limits", "tensorwise: N = 184"][0] == "note"


def test_selftest_reports_a_library_that_gives_wrong_numbers(command, tmp_path, emulate):
    emulate("sm_90", triton=False)["ignores_scales"] = 1
    status, results = selftest_results(command, tmp_path)
    assert status == 1 and results["cublaslt", "rowwise: decode, prepared"][0] == "failed"
    assert results["reference", "rowwise: decode, prepared"][0] == "ok"


def test_tune(command, tmp_path, monkeypatch):
    monkeypatch.setenv("GEMM_BACKENDS_TUNING", str(tmp_path / "tuning.json"))
    status, text = command("tune --shape 4x16x64 --recipe mxfp8 --device cpu --json")
    report = json.loads(text)
    assert status == 0 and [result["activations"] for result in report["results"]] == ["mxfp8", "none"]
    assert [len(winners) for winners in json.loads(Path(report["file"]).read_text())["cards"].values()] == [2]
