"""Times the planner's candidates on this card, and fits the cost models to the timings. See docs/calibration.md."""

import argparse
import json
import os
from pathlib import Path
from typing import Any

import torch
from calibration import cases, fit
from calibration.measure import measure

from gemm_backends._runtime import probe
from gemm_backends._spec import calibration
from gemm_backends._spec.limits.loader import OVERLAY_VARIABLE

_FOLDS = 4
# The defaults of these are too rough for a tuned architecture, so its other cards take a timed card's, as shares of
# their own peak rates.
_SHARED = "triton"


def entry(evidence: str, numbers: fit.Numbers) -> dict[str, Any]:
    models: dict[str, dict[str, float]] = {}
    for (model, name), value in numbers.items():
        models.setdefault(model, {})[name] = value
    return {"evidence": evidence, "models": models}


def text(entries: dict[str, Any]) -> str:
    """JSON, with a line for each model."""
    parts = []
    for key, own in entries.items():
        models = ",\n".join(f"  {json.dumps(name)}: {json.dumps(numbers)}" for name, numbers in own["models"].items())
        parts.append(f'{json.dumps(key)}: {{"evidence": {json.dumps(own["evidence"])}, "models": {{\n{models}\n}}}}')
    return "{\n" + ",\n".join(parts) + "\n}\n"


def refit(path: Path, held_out: bool) -> dict[str, Any]:
    """The entries that one card's timings give. Prints their regret."""
    machine, timings = cases.read(path)
    card, device, published = machine["card"], probe.describe(machine["card"]), set(cases.headline())

    def compare(title: str, some: list[cases.Timed], numbers: fit.Numbers) -> None:
        fitted = fit.with_numbers(device, numbers)
        picks = [fit.picked(each, fitted) for each in some]
        print(f"{card}, {len(some)} {title}\n  as timed: {fit.Regret.of(some, [each.pick for each in some])}")
        print(f"  fitted:   {fit.Regret.of(some, picks)}")
        for each, pick in zip(some, picks, strict=True):
            if title == "headline cases" and each.us.get(pick, torch.inf) > 1.01 * each.us[each.pick]:
                print(f"  slower: {each.case}: {pick} {each.us.get(pick)} us, was {each.pick} {each.us[each.pick]}")

    if held_out:
        # Whole weights are held out, since the cases of one resemble each other.
        unseen = [each for each in timings if each.case not in published and each.case.n // 64 % _FOLDS == 0]
        compare("cases held out of a fit", unseen, fit.fit([each for each in timings if each not in unseen], device))
    numbers = fit.fit(timings, device)
    compare("cases", timings, numbers)
    compare("headline cases", [each for each in timings if each.case in published], numbers)
    shared = {key: value for key, value in numbers.items() if key[0].startswith(_SHARED)}
    return {
        device.architecture: entry(f"Those of the {card}. Not timed on the other cards.", shared),
        card: entry(f"Fitted to the {len(timings)} cases of benchmarks/calibration/{path.name}.", numbers),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="+", choices=("measure", "fit"))
    parser.add_argument("--folder", type=Path, default=cases.FOLDER, help="of the timings")
    parser.add_argument("--seconds", type=float, default=300, help="after which measuring stops")
    parser.add_argument("--weights", type=int, default=200, help="random ones, to time three calls on each")
    parser.add_argument("--held-out", action="store_true", help="also fit without a quarter of them, and judge there")
    options = parser.parse_args()
    if os.environ.get(OVERLAY_VARIABLE):
        parser.error(f"{OVERLAY_VARIABLE} is set; wanted the shipped limits")
    if "measure" in options.steps:
        drawn = (
            *cases.further(options.weights // 12),
            *cases.middling(options.weights // 4, options.weights * 3 // 20),
            *cases.above_two_tiles(options.weights * 3 // 20),
            *cases.drawn(options.weights),
        )
        print("wrote", measure([*cases.headline(), *drawn], options.folder, options.seconds))
    if "fit" in options.steps:
        paths = sorted(options.folder.glob("*.jsonl"))
        if not paths:
            parser.error(f"{options.folder} holds no timings")
        torch.set_num_threads(1)  # for one order of summation
        entries = dict(calibration.entries())
        for path in paths:
            entries |= refit(path, options.held_out)
        calibration.PATH.write_text(text(entries))
        print("wrote", calibration.PATH)


if __name__ == "__main__":
    main()
