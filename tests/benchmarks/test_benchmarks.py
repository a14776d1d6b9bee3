"""The benchmarks' own logic, at tiny sizes on the CPU, and the stages of `make gpu-check`."""

import ast
import dataclasses
import importlib.util
import json
import re
import sys

import gpu_check
import host_time
import pytest
import record
import run
import torch
from harness.suites import Groups
from session import Session

import gemm_backends as gb

CPU = Session(torch.device("cpu"), rehearsal=True)
SIZE = (16, 128, 512)
TINY = {
    "decode": {"16x128x512": SIZE},
    "prefill": {"16x128x512": SIZE},
    "refill": {"16x128x512": SIZE},
    "grouped": {"16x128x512 in 3": (SIZE, Groups(3, uneven=True))},
    "training": {"64x128x128": (64, 128, 128)},
    "host": {title: case for title, case in host_time.CASES.items() if case[1:] == (host_time.SMALL, None)},
    "host_training": {"step": SIZE},
}


@pytest.fixture
def tiny(monkeypatch):
    whole = run.benchmark_named
    monkeypatch.setattr(run, "benchmark_named", lambda name: dataclasses.replace(whole(name), cases=TINY[name]))
    monkeypatch.setattr("grouped.COPIED_ELEMENTS", 1024)


def test_the_headline_tables_are_written_and_fit_the_docs(tiny, tmp_path):
    doc_blocks = pytest.importorskip("doc_blocks")
    assert run.run(list(run.HEADLINE), CPU, tmp_path / "new.json", {}, "abcdef0")
    tables = record.load(tmp_path / "new.json")
    assert list(tables) == list(run.HEADLINE)
    for name, table in tables.items():
        assert table["commit"] == "abcdef0" and "torch" in table["versions"]
        assert all(f"\n| {title} | " in doc_blocks.BLOCKS[name](tables) for title in TINY[name])
    for call in ("matmul", "linear", "grouped_matmul in 4 groups"):
        assert {"BF16", "control", "mxfp8", "mxfp8 out="} <= set(tables["host"]["figures"][call])


def test_a_wrong_result_is_not_timed_and_stops_no_other_table(tiny, tmp_path, monkeypatch, capsys):
    right = gb.grouped_matmul
    monkeypatch.setattr(gb, "grouped_matmul", lambda *arguments: right(*arguments) * 1.02)
    assert not run.run(["grouped", "decode"], dataclasses.replace(CPU, peers=False), tmp_path / "new.json", {}, None)
    (name, table), *others = record.load(tmp_path / "new.json").items()
    assert (name, others) == ("decode", []) and "torch tensorwise" not in table["figures"]["16x128x512"]
    assert "grouped_matmul with blocks of (-1, -1) has an error" in capsys.readouterr().err


def test_a_slowdown_fails_the_run_and_is_named(tiny, tmp_path, monkeypatch, capsys):
    path, times = tmp_path / "figures.json", {"BF16": 20.0, "rowwise linear": 10.0}
    monkeypatch.setattr(run, "measure", lambda *case: dict(times))
    assert run.run(["decode"], CPU, path, {}, None)
    baseline = run.read_baseline(path, ["decode"], CPU)
    assert run.run(["decode"], CPU, path, baseline, None)
    times["rowwise linear"] = 11.0
    assert not run.run(["decode"], CPU, path, baseline, None)
    assert "SLOWED: decode, 16x128x512, rowwise linear: 10.0% slower" in capsys.readouterr().out
    assert len(json.loads(path.read_text())["slowed"]) == 1


def test_a_baseline_from_another_card_is_refused():
    with pytest.raises(SystemExit, match="is from NVIDIA"):
        run.read_baseline(record.PUBLISHED, ["decode"], CPU)


def test_every_published_table_has_its_benchmark(capsys):
    assert set(record.load(record.PUBLISHED)) <= set(run.NAMES)
    titan = ["titan_training"] if importlib.util.find_spec("torchtitan") else []
    assert run.selected(["all"], CPU) == ["load_memory", *titan, "convert", "convert_layer"]
    assert "Left out: decode, which needs a GPU" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="no benchmark 'decoder'"):
        run.selected(["decoder"], CPU)


def test_the_headline_benchmarks_use_only_the_public_api():
    own = {"run", "session", "candidates", *(run.NAMES[name] for name in run.HEADLINE)}
    shared = (record.ROOT / "gemm_backends/_tools/bench" / name for name in ("accuracy", "peers", "suites", "timing"))
    for path in (*(record.ROOT / "benchmarks" / name for name in own), *shared):
        assert not re.search(r"\n(import|from) gemm_backends\.|gb\._[a-z]", path.with_suffix(".py").read_text()), path


@pytest.mark.parametrize("selection", [gpu_check.TESTS, gpu_check.SANITIZED], ids=["tests", "sanitizer"])
def test_every_test_that_the_gpu_pass_names_exists(selection):
    for name, chosen in selection.items():
        module = ast.parse((record.ROOT / "tests" / f"{name}.py").read_text())
        functions = " ".join(node.name for node in module.body if isinstance(node, ast.FunctionDef))
        assert [parts for parts in chosen if (parts if isinstance(parts, str) else parts[0]) not in functions] == []


def test_a_stage_that_fails_or_hangs_leaves_its_log_and_stops_no_other(tmp_path, capsys):
    programs = {"good": "print('fine')", "bad": "raise SystemExit('broken')", "slow": "import time; time.sleep(99)"}
    stages = gpu_check.side_by_side({name: [sys.executable, "-c", own] for name, own in programs.items()}, tmp_path, 3)
    assert {name: own["passed"] for name, own in stages.items()} == {"good": True, "bad": False, "slow": False}
    assert (tmp_path / "bad.log").read_text() == "broken\n" and "slow FAILED for want" in capsys.readouterr().out
