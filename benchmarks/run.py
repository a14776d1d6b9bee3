"""Runs benchmarks on this GPU, and writes their tables into a JSON file.

python benchmarks/run.py [NAME ...] [--json FILE] [--baseline FILE] [--no-peers] [--seed N]

A NAME is a table's, `headline` (the default) or `all`. The headline benchmarks use only the public API, so with
another version of the package first on PYTHONPATH they measure that one.
"""

import argparse
import contextlib
import dataclasses
import importlib
import importlib.metadata
import multiprocessing
import os
import re
import subprocess
import time
import traceback
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import partial
from pathlib import Path

import compare
import record
import torch
from record import ROOT, Row, Table
from session import MODEL, SEED, Benchmark, Session

import gemm_backends as gb

# The tables that each module makes.
MODULES = {
    "training": ("training", "training_compiled", "training_sizes"),
    "decode": ("decode", "humming"),
    "prefill": ("prefill", "prefill_cases", "real_tensors"),
    "grouped": ("grouped", "deep_gemm"),
    "drawn": ("mid_rows", "any_rows", "deep_gemm_drawn"),
    "moe": ("moe", "moe_models", "moe_memory", "swiglu_mlp"),
    "four_bit": ("four_bit", "four_bit_moe"),
    "expert_training": ("expert_training", "expert_loss"),
    "in_transformers": ("load_memory", "moe_model", "dense_model"),
    "in_torchtitan": ("titan_training",),
    "host_time": ("host", "host_training", "first_calls"),
    "first_minute": ("new_counts", "empty_cache", "after_warmup"),
    "portable": ("portable", "portable_moe"),
    "routes": ("routes", "sustained"),
    "models": ("converted_model", "converted_books", "training_example"),
    "convert": ("convert", "convert_layer"),
    **{name: (name,) for name in ("refill", "other_shapes", "cast", "error_against_k", "guard")},
}
NAMES = {name: module for module, names in MODULES.items() for name in names}
HEADLINE = ("training", "decode", "prefill", "grouped", "host", "refill", "host_training")
VERSIONS = ("torch", "triton", "nvidia-cublas", "nvidia-cublas-cu12")


def benchmark_named(name: str) -> Benchmark:
    return getattr(importlib.import_module(NAMES[name]), name)


def installed(distributions: tuple[str, ...]) -> dict[str, str]:
    found = {}
    for name in distributions:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found["cuBLASLt" if "cublas" in name else name] = importlib.metadata.version(name)
    return found


def commit_of(folder: Path) -> str | None:
    """None unless the folder is the top of a checkout."""
    if not (folder / ".git").exists():
        return None
    command = ["git", "-C", folder, "describe", "--always", "--dirty", "--exclude=*"]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None


def card(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return next(iter(re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())), "CPU")


def measure(name: str, session: Session, title: str) -> Row:
    benchmark = benchmark_named(name)
    try:
        return benchmark.measure(session, benchmark.cases_in(session)[title])
    finally:
        torch.cuda.empty_cache()


def rehearse(names: list[str], session: Session, jobs: int) -> bool:
    """Fills the kernel caches from several processes, which have all ended before anything is timed."""
    rehearsed = [name for name in names if benchmark_named(name).rehearsed]
    cases = [(name, title) for name in rehearsed for title in benchmark_named(name).cases_in(session)]
    session, context = dataclasses.replace(session, rehearsal=True), multiprocessing.get_context("spawn")
    start = time.perf_counter()
    with ProcessPoolExecutor(jobs, context, torch.set_num_threads, (1,)) as pool:
        futures = {pool.submit(measure, name, session, title): f"{name} {title}" for name, title in cases}
        for future in as_completed(futures):
            print(f"{time.perf_counter() - start:5.1f} s  {futures[future]}: {future.exception() or 'compiled'}")
    return not any(future.exception() for future in futures)


def make_table(name: str, session: Session, commit: str | None) -> Table:
    benchmark, rows = benchmark_named(name), {}
    for title in benchmark.cases_in(session):
        rows[title] = measure(name, session, title)
        print(f"  {title}: " + ", ".join(f"{column} {value:.4g}" for column, value in rows[title].items()), flush=True)
    figures = {
        title: {column: float(f"{value:.5g}") for column, value in row.items()}
        for title, row in benchmark.summarise(rows).items()
    }
    return Table(
        card=card(torch.device("cpu") if benchmark.on_cpu else session.device),
        versions=installed(VERSIONS[: 1 if benchmark.on_cpu else None] + benchmark.needs),
        commit=commit,
        method=benchmark.method_in(session),
        peers=session.peers,
        figures=figures,
    )


def slowed(name: str, session: Session, before: Table, now: Table) -> list[str]:
    """Prints every figure that is past the limit, and returns those for which noise is no excuse."""
    noise, lines = benchmark_named(name).noise, []
    for found in compare.slowdowns(before["figures"], now["figures"], noise, partial(measure, name, session)):
        line = f"{name}, {found.row}, {found.column}: {found.by:.1%} slower"
        print(f"  {line}{'' if found.certain else ', which is within its noise'}", flush=True)
        lines += [line] * found.certain
    return lines


def read_baseline(path: Path | None, names: list[str], session: Session) -> dict[str, Table]:
    if path is None:
        return {}
    tables = {name: own for name, own in record.load(path).items() if name in names and benchmark_named(name).noise}
    if not tables:
        raise SystemExit(f"error: '{path}' has none of the tables to compare")
    for table in tables.values():
        if table["card"] != card(session.device):
            raise SystemExit(f"error: '{path}' is from {table['card']}, and this is {card(session.device)}")
    return tables


def run(names: list[str], session: Session, path: Path, baseline: dict[str, Table], commit: str | None) -> bool:
    """Each table is written as soon as it is whole, and one that fails does not stop the others."""
    commit = commit or commit_of(Path(gb.__file__).parents[1])
    outcomes, slower = {}, []
    print(f"Measuring {Path(gb.__file__).parent} at commit {commit or 'unknown'} on {card(session.device)}")
    for name in names:
        print(f"{name}: {benchmark_named(name).method_in(session)}", flush=True)
        start, tables, passed = time.perf_counter(), {}, True
        try:
            tables[name] = make_table(name, session, commit)
            slower += slowed(name, session, baseline[name], tables[name]) if name in baseline else []
        except Exception:
            traceback.print_exc()
            passed = False
        outcomes[name] = {"passed": passed, "seconds": round(time.perf_counter() - start, 1)}
        record.update(path, tables, benchmarks=outcomes, slowed=slower if baseline else None)
    failed = [name for name, outcome in outcomes.items() if not outcome["passed"]]
    for line in (*(f"FAILED: {name}" for name in failed), *(f"SLOWED: {line}" for line in slower)):
        print(line)
    if baseline and not slower:
        print(f"Compared {', '.join(baseline)}: nothing slowed by more than {compare.LIMIT:.0%} and its noise.")
    print(f"The figures are in {path}", flush=True)
    return not (failed or slower)


def selected(given: list[str], session: Session) -> list[str]:
    """Of `all`, those that lack something are left out. One that is named must run."""
    names = []
    for word in given:
        if word not in (*NAMES, "headline", "all"):
            raise SystemExit(f"error: there is no benchmark '{word}'; wanted headline, all, {', '.join(NAMES)}")
        for name in {"headline": HEADLINE, "all": NAMES}.get(word, [word]):
            benchmark = benchmark_named(name)
            lacks = [own for own in benchmark.needs if not installed((own,))]
            lacks += ["a GPU"] * (not benchmark.on_cpu and not session.on_gpu)
            lacks += ["--books"] * (name == "converted_books" and not session.books)
            if lacks and word != "all":
                raise SystemExit(f"error: the {name} benchmark needs {' and '.join(lacks)}")
            if lacks:
                print(f"Left out: {name}, which needs {' and '.join(lacks)}")
            else:
                names.append(name)
    return list(dict.fromkeys(names))


def options(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", type=Path, default=ROOT / "build" / "gpu-check" / "figures.json")
    parser.add_argument("--baseline", type=Path, help="an earlier file: fail if a headline figure has slowed")
    parser.add_argument("--commit", help="of the package, if it is not in a git checkout")
    return parser


def new_session(**settings: object) -> Session:
    os.environ["GEMM_BACKENDS_TUNING"] = os.path.join(os.devnull, "untuned.json")
    return Session(torch.device("cuda" if torch.cuda.is_available() else "cpu"), **settings)


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("names", nargs="*", default=["headline"], metavar="NAME")
    parser.add_argument("--no-peers", action="store_true", help="headline tables hold only ours and BF16")
    parser.add_argument("--jobs", type=int, default=min(12, os.cpu_count() or 1), help="compiling first; 0 if cached")
    parser.add_argument("--compile-only", action="store_true")
    parser.add_argument("--model", default=MODEL, help="a Hugging Face name or a folder")
    parser.add_argument("--books", type=Path, help="a folder of .txt files: NLTK's selection from Project Gutenberg")
    parser.add_argument("--seed", type=int, default=SEED, help="another one draws the drawn shapes afresh")
    arguments = parser.parse_args()
    session = new_session(
        peers=not arguments.no_peers, model=arguments.model, books=arguments.books, seed=arguments.seed
    )
    names = selected(arguments.names, session)
    baseline = read_baseline(arguments.baseline, names, session)
    if arguments.compile_only:
        raise SystemExit(not rehearse(names, session, max(1, arguments.jobs)))
    record.update(arguments.json, {})  # or an unusable file would show only after minutes
    if arguments.jobs:
        rehearse(names, session, arguments.jobs)
    raise SystemExit(not run(names, session, arguments.json, baseline, arguments.commit))


if __name__ == "__main__":
    main()
