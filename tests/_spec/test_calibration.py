"""The calibration data: which numbers a card gets, how good their picks are, and the tool that makes them."""

import json

import calibrate
import pytest
from calibration import cases, fit, measure
from calibration.candidates import parse, quickest
from calibration.cases import Case, Timed

import gemm_backends as gb
from gemm_backends._engine import registry
from gemm_backends._runtime import probe
from gemm_backends._spec import calibration
from gemm_backends.backends._hopper.backend import HopperBackend

STORED = sorted(cases.FOLDER.glob("*.jsonl"))


def test_a_card_has_its_own_numbers_then_its_architectures_then_the_defaults():
    default, sm_90, h200 = (calibration.entries()[key]["models"] for key in ("default", "sm_90", "H200 SXM"))
    for card, triton, decode in (("H200", h200, h200), ("H100", sm_90, default), ("B200", default, default)):
        costs = probe.describe(card).costs
        assert costs["triton"].compute == triton["triton"]["compute"]
        assert costs["hopper.decode"].launch_us == decode["hopper.decode"]["launch_us"]
        assert vars(costs["hipblaslt"]) == default["hipblaslt"]


def test_the_file_is_as_the_tool_writes_it_and_a_fitted_card_has_its_timings():
    entries = calibration.entries()
    assert calibrate.text(entries) == calibration.PATH.read_text()
    assert set(entries) - {"default", "sm_90"} == {cases.read(path)[0]["card"] for path in STORED}
    for own in entries.values():
        assert {(model, name) for model, numbers in own["models"].items() for name in numbers} <= set(fit.defaults())


@pytest.mark.parametrize("card", ["H100", "H200"])
def test_a_limits_file_overrides_what_it_names_and_no_more(overlay, card):
    before = probe.describe(card).costs
    overlay("""
        speed:
          launch_us: 7
          routes:
            triton.fnuz: {latency_us: 0}
            triton: {compute: 1}
            cublaslt.rowwise: {wave_us: null}
            cublaslt.blockwise: {wave_us: [1, 2]}
    """)
    wanted = {name: dict(vars(model)) for name, model in before.items()}
    wanted["speed"]["launch_us"], wanted["triton"]["compute"] = 7, 1
    wanted["triton.fnuz"] = wanted["triton"] | {"latency_us": 0, "serial_us": 0}
    wanted["cublaslt.rowwise"] |= {"wave_us": 0, "wave_k_us": 0}
    wanted["cublaslt.blockwise"] |= {"wave_us": 1, "wave_k_us": 2}
    assert {name: vars(model) for name, model in probe.describe(card).costs.items()} == wanted


@pytest.mark.parametrize("path", STORED, ids=lambda path: path.stem)
def test_the_picks_are_near_the_best_of_the_stored_timings(path):
    machine, timings = cases.read(path)
    card, published = machine["card"], set(cases.headline())
    picks = [fit.picked(each, probe.describe(card)) for each in timings]
    regret = fit.Regret.of(timings, picks)
    assert regret.mean < 0.025 and regret.worst < 0.45 and regret.untimed <= len(timings) / 100, regret
    for (case, old, us), pick in zip(timings, picks, strict=True):
        assert case not in published or us[pick] <= 1.02 * us[old], (case, pick, old)
    for (case, *_), pick in list(zip(timings, picks, strict=True))[::5]:
        if case.call == "matmul":  # the tool's picks are the planner's
            options = {"prepared": case.prepared, "groups": case.groups, "precision": case.precision}
            plan = gb.explain(case.m, case.n, case.k, case.scalings, device=card, **options)
            assert (plan.backend, plan.route.name) == parse(pick)[1:3], case


def test_a_fit_learns_that_a_library_is_slow_and_gives_the_same_numbers_again():
    device = probe.describe("H100")
    start, timings = fit.with_numbers(device, {}), []
    for size in ((2048, 4096, 4096), (4096, 2048, 8192), (3000, 5120, 2048)):
        guesses = fit.predicted(Timed(case := Case("matmul", "tensorwise", *size), "", {}), start)
        near = ("cublaslt tensorwise", "hopper prefill")
        us = {name: us * (1.4 if "cublaslt" in name else 1) for name, us in guesses.items() if name.startswith(near)}
        timings.append(Timed(case, quickest(guesses, case), us))
    numbers = fit.fit(timings, device, rounds=2)
    picks = [fit.picked(each, fit.with_numbers(device, numbers)) for each in timings]
    assert fit.Regret.of(timings, [each.pick for each in timings]).mean > 0.1
    assert fit.Regret.of(timings, picks).worst < 0.02
    assert not any(model.startswith(("hopper.decode", "triton")) for model, _ in numbers)  # which were not timed
    assert fit.fit(timings, device, rounds=2) == numbers


@pytest.mark.parametrize(
    "case", [Case("linear", "rowwise", 9, 128, 256), Case("matmul", "blockwise", 9, 128, 256, 2, True)], ids=str
)
def test_measuring_runs_the_candidate_that_it_names(hopper_kernels, monkeypatch, case):
    class Untimed:
        def timer(self, calls, predicted_us):
            return lambda: predicted_us

    bound, bind = [], HopperBackend.bind
    monkeypatch.setattr(HopperBackend, "bind", lambda *given: bound.append(given[1]) or bind(*given))
    monkeypatch.setattr(registry, "_backends", registry.backends())
    monkeypatch.setattr(measure, "_MOST_TILES", 2)
    device = probe.resolve(hopper_kernels)
    graphs = measure.Graphs() if device.type == "cuda" else Untimed()
    timed = measure.time_case(case, probe.describe("H200"), device, graphs)
    ours = [parse(name)[2:] for name in timed.us if "hopper" in name]
    assert len(ours) > 1 and [(route.name, route.choice) for route in bound if route.choice] == ours
    assert timed.pick in timed.us and json.loads(timed.line()) == [list(case), timed.pick, timed.us]
