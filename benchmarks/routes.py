"""Single backends, and sustained load, through `gemm-backends bench`."""

import json
import subprocess
import sys
from typing import Any

from record import Row
from session import GRAPHS, Benchmark, Session

FLOAT32_SCALES = "--recipe tensorwise --recipe rowwise --recipe blockwise"
CASES = {  # the command's options
    "cublaslt, decode": f"--backend cublaslt --suite decode {FLOAT32_SCALES}",
    "cublaslt, prefill": f"--backend cublaslt --suite prefill {FLOAT32_SCALES}",
    "widen, prefill": "--backend widen --suite prefill --recipe mxfp8",
}


def bench(options: str) -> dict[str, Any]:
    return json.loads(
        subprocess.check_output([sys.executable, "-m", "gemm_backends", "bench", "--json", *options.split()])
    )


def speeds(session: Session, options: str) -> Row:
    fields = {"": "over_torch", " worst": "worst_over_torch", " x BF16": "over_bf16"}
    found = bench(options)["summary"]
    return {own["recipe"] + suffix: own[field] for own in found for suffix, field in fields.items() if own[field]}


def under_load(session: Session, shape: str) -> Row:
    found = bench(f"--shape {shape} --sustained 2 --prepared")["results"]
    peers = {f"torch {own['recipe']}": own["torch_us"] for own in found if own["torch_us"]}
    return {"BF16": found[0]["bf16_us"]} | {own["recipe"]: own["us"] for own in found} | peers


routes = Benchmark(f"{GRAPHS}; speed", CASES, speeds, rehearsed=False)
sustained = Benchmark("graph replays for 2 s; us", {"4096x4096x7168": "4096x4096x7168"}, under_load, rehearsed=False)
