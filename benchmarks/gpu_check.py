"""One pass on a GPU: the tests that matter most, a short sanitizer run and the headline benchmarks.

python benchmarks/gpu_check.py [--json FILE] [--baseline FILE] [--limit SECONDS]

The tests, the sanitizer and the compilation of the benchmarks' kernels run side by side, each with a log beside the
JSON file. The benchmarks are timed when all three have ended, whether or not they passed.
"""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import record
import run
from record import ROOT

# For each file, parts of its tests' names, or pairs of that and a part of their parameters.
Selection = dict[str, list[str | tuple[str, str]]]

DEFAULT = "cuda-default"
TESTS: Selection = {
    "backends/test_hopper": ["test_"],
    "backends/test_prefill": ["ragged_edges", "ragged_wide", "ragged_outputs", "of_scales", "long_"],
    "backends/test_grouped_hopper": ["test_"],
    "backends/test_fused_hopper": ["prefill_epilogues", "quantisers_bytes", ("decode_tile", "blockwise")],
    "backends/test_few_tokens": ["test_"],
    "_ops/test_moe": ["a_graph_replays"],
    "nn/test_experts": [("many_tiles", "None")],
    "_ops/test_grouped": [("a_graph_replays", "hopper"), ("ragged_groups_of_random_sizes", "blockwise")],
    "_ops/test_large": [("model_sized_products", DEFAULT), "cublaslt_splits_k"],
    "_ops/test_linear": [("ragged_wide", DEFAULT), ("auto_is_as_accurate", DEFAULT)],
    "_ops/test_matmul": [
        *(("ragged_shapes", DEFAULT), ("a_repeated_call", DEFAULT), ("out_may_share", DEFAULT)),
        *(("regular_shapes", "cuda-cublaslt"), ("regular_shapes", "cuda-triton-blockwise")),
    ],
    "_ops/test_special_values": [("a_non_finite_input", DEFAULT)],
    "_ops/test_torch_integration": [("graphs_replay", DEFAULT), ("a_side_stream", DEFAULT), ("two_threads", DEFAULT)],
    "_casts/test_quantize": [("model_sized_bytes", "7168")],
    "nn/test_compiled_layers": ["a_training_step_can_be_captured"],
    "nn/test_refill": ["a_graph_follows_a_load", "a_large_layer_follows"],
}
SANITIZED: Selection = {
    "backends/test_hopper": ["ragged_blocks_of_other_sizes"],
    "nn/test_experts": ["a_step_on_a_gpu"],
    "_ops/test_grouped": ["offsets_that_are_bad_give_nan"],
    "nn/test_refill": [("hopper_follows_a_weight", "none"), ("hopper_follows_a_weight", "mxfp8")],
}


def files(selection: Selection) -> str:
    return " ".join(f"tests/{name}.py" for name in selection)


def expression(selection: Selection) -> str:
    """For pytest's -k."""
    terms = (
        " and ".join([f"{Path(name).name}.py", *([parts] if isinstance(parts, str) else parts)])
        for name, chosen in selection.items()
        for parts in chosen
    )
    return " or ".join(f"({term})" for term in terms)


def commands(cores: int) -> dict[str, list[str]]:
    def share(sixteenths: int) -> int:
        return max(1, min(cores, 16) * sixteenths // 16)

    make = ["make", "--no-print-directory", "--silent", "VENV=", f"PYTHON={sys.executable}"]
    options = f"{files(TESTS)} -m gpu -k '{expression(TESTS)}' --gemm-require-gpu --durations 40"
    return {
        "tests": [*make, "test", f"JOBS={share(8)}", f"TEST_OPTIONS={options}"],
        "sanitizer": [
            *(*make, "sanitize", f"SHARDS={share(5)}", f"SANITIZED={expression(SANITIZED)}"),
            *("UNCHECKED=_Z", f"TEST_OPTIONS={files(SANITIZED)} --durations 5"),  # ours are not mangled, torch's are
        ],
        "compile": [sys.executable, str(ROOT / "benchmarks" / "run.py"), "--compile-only", f"--jobs={share(4)}"],
    }


def start(command: list[str], log: Path, limit: float) -> subprocess.Popen[bytes]:
    """`timeout` passes a signal on to all that the command started."""
    limited = ["timeout", "--signal=INT", "--kill-after=3", str(limit), *command]
    with log.open("w") as output:
        environment = os.environ | {"PYTHONUNBUFFERED": "1"}
        return subprocess.Popen(limited, cwd=ROOT, env=environment, stdout=output, stderr=output)


def side_by_side(stages: dict[str, list[str]], folder: Path, limit: float) -> dict[str, dict[str, object]]:
    began, logs = time.perf_counter(), {name: folder / f"{name}.log" for name in stages}
    processes = {name: start(command, logs[name], limit) for name, command in stages.items()}

    def outcome(name: str) -> dict[str, object]:
        passed, seconds = processes[name].wait() == 0, time.perf_counter() - began
        verdict = "passed" if passed else "FAILED" + " for want of time" * (seconds >= limit)
        last_lines = logs[name].read_text(errors="replace").splitlines()[-1 if passed else -20 :]
        print(f"{name} {verdict} in {seconds:.0f} s; see {logs[name]}", *last_lines, sep="\n  ", flush=True)
        return {"passed": passed, "seconds": round(seconds, 1)}

    with ThreadPoolExecutor(len(stages)) as pool:
        try:
            return dict(zip(stages, pool.map(outcome, stages), strict=True))
        finally:
            for process in processes.values():
                process.terminate()


def main() -> None:
    parser = run.options(__doc__)
    parser.add_argument("--limit", type=float, default=600, help="seconds after which a stage is stopped, and fails")
    arguments = parser.parse_args()
    session, path = run.new_session(), arguments.json
    names = run.selected(["headline"], session)
    baseline = run.read_baseline(arguments.baseline, names, session)
    record.update(path, {}, stages=None)
    stages = side_by_side(commands(len(os.sched_getaffinity(0))), path.parent, arguments.limit)
    record.update(path, {}, stages=stages)
    began, passed = time.perf_counter(), run.run(names, session, path, baseline, arguments.commit)
    stages["benchmarks"] = {"passed": passed, "seconds": round(time.perf_counter() - began, 1)}
    record.update(path, {}, stages=stages)
    for name, own in stages.items():
        print(f"{name}: {'passed' if own['passed'] else 'FAILED'} in {own['seconds']} s")
    raise SystemExit(not all(own["passed"] for own in stages.values()))


if __name__ == "__main__":
    main()
