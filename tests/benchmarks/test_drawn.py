"""The benchmarks at drawn shapes: their draws, their checks and their blocks of the docs."""

import dataclasses
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import candidates
import doc_blocks
import drawn
import other_shapes
import pytest
import record
import run
import torch
from record import RECIPES
from session import Session

import gemm_backends as gb

CPU = Session(torch.device("cpu"), rehearsal=True)
TABLES = run.MODULES["drawn"]
WIDE = (5, 1280, 256)  # has more columns than are checked


@pytest.mark.parametrize(
    ("name", "count", "rows", "longest", "median_rows"),
    [
        ("mid_rows", 24, range(48, 641), 28672, 175),
        ("any_rows", 24, range(1, 8193), 28672, 91),
        ("deep_gemm_drawn", 16, range(4, 8193, 4), 32768, 181),
    ],
)
def test_draws_keep_to_their_bounds_and_are_even_in_the_logarithm(name, count, rows, longest, median_rows):
    draws = [tuple(getattr(drawn, name).cases(seed).values()) for seed in range(200)]
    assert len(set(draws)) == 200 and {len(draw) for draw in draws} == {count}
    m, n, k = zip(*(size for draw in draws for size in draw), strict=True)
    assert set(m) <= set(rows) and statistics.median(m) == pytest.approx(median_rows, rel=0.2)
    assert set(n) <= set(range(2560, 28673, 128)) and set(k) <= set(range(2560, longest + 1, 128))
    assert max(k) > 0.98 * longest


def test_other_shapes_are_those_that_were_published():
    assert list(other_shapes.other_shapes.cases) == list(record.load(record.PUBLISHED)["other_shapes"]["figures"])


def test_the_seed_reaches_the_rehearsal_the_measurement_and_the_docs(monkeypatch, tmp_path):
    seen = {True: [], False: []}

    def measure(session, size):
        seen[session.rehearsal].append(size)
        return dict.fromkeys(("BF16", *RECIPES), 1.0)

    monkeypatch.setattr(drawn, "any_rows", dataclasses.replace(drawn.any_rows, measure=measure, on_cpu=True))
    monkeypatch.setattr(run, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    monkeypatch.setenv("GEMM_BACKENDS_TUNING", "")  # so that what the run sets is undone
    monkeypatch.setattr("sys.argv", ["run.py", "any_rows", "--seed", "7", "--json", str(tmp_path / "new.json")])
    with pytest.raises(SystemExit) as status:
        run.main()
    assert not status.value.code and seen[True] == seen[False] == list(drawn.any_rows.cases(7).values())
    assert "ONLY=any_rows SEED=7`" in doc_blocks.BLOCKS["any_rows"](record.load(tmp_path / "new.json"))


@pytest.fixture
def deep_gemm(monkeypatch):
    def fp8_gemm_nt(a, w, out, compiled_dims):
        out.copy_(gb.ScaledTensor(*a, "1x128").dequantize() @ gb.ScaledTensor(*w, "128x128").dequantize().T)

    monkeypatch.setitem(sys.modules, "deep_gemm", SimpleNamespace(fp8_gemm_nt=fp8_gemm_nt))


@pytest.mark.parametrize("name", TABLES)
def test_a_shape_gets_a_time_for_each_candidate(name, deep_gemm):
    row = getattr(drawn, name).measure(CPU, WIDE)
    assert set(row) == ({"blockwise", "DeepGEMM"} if name == "deep_gemm_drawn" else {"BF16", "control", *RECIPES})
    assert min(row.values()) > 0


@pytest.mark.parametrize(("name", "call"), [("mid_rows", "linear"), ("deep_gemm_drawn", "matmul")])
def test_a_wrong_last_tile_is_not_timed(name, call, deep_gemm, monkeypatch):
    right, last = getattr(gb, call), torch.arange(WIDE[1] - 32, WIDE[1])
    monkeypatch.setattr(gb, call, lambda *given, **named: right(*given, **named).index_fill(1, last, 0))
    with pytest.raises(ArithmeticError, match=f"{call} with blocks of"):
        getattr(drawn, name).measure(CPU, WIDE)


@pytest.mark.parametrize("scaling", ["tensorwise", "rowwise", "1x128", "128x128", "mxfp8"])
def test_sampled_rows_keep_their_values(scaling):
    matrix = gb.quantize(torch.randn(300, 200) * torch.arange(1, 301)[:, None], scaling)
    rows = torch.tensor([0, 127, 128, 299])
    assert torch.equal(candidates.rows_of(matrix, rows).dequantize(), matrix.dequantize()[rows])


def block(name, figures):
    return doc_blocks.BLOCKS[name]({name: record.load(record.PUBLISHED)["decode"] | {"figures": figures}})


def test_blocks_give_the_mean_the_worst_and_its_shape():
    times = {"48x1x1": (1, 8), "128x1x1": (4, 8), "640x1x1": (2, 64)}
    rows = {size: dict.fromkeys(("BF16", *RECIPES), 8) | {"rowwise": a, "mxfp8": b} for size, (a, b) in times.items()}
    text = block("mid_rows", rows)
    assert "| 48 to 128 | 2 | 1.00 (1.00) | 4.00 (2.00) | 1.00 (1.00) | 1.00 (1.00) |\n| 129 to 256 | 0 |  |" in text
    for own in (text, block("any_rows", rows)):
        assert "| **all** | 3 | 1.00 (1.00) | 4.00 (2.00) | 1.00 (1.00) | 0.50 (0.12) |" in own
        assert "| The worst shape |  | 48x1x1 | 128x1x1 | 48x1x1 | 640x1x1 |" in own
    rows = {"4x1x1": {"DeepGEMM": 8, "blockwise": 1}, "8x1x1": {"DeepGEMM": 1, "blockwise": 2}}
    assert "| 2 | 2.00 (0.50) | 8x1x1 |" in block("deep_gemm_drawn", rows)
