"""The generated blocks of the docs, by name: each turns tables of figures into Markdown."""

import statistics
from collections.abc import Callable, Iterable, Sequence

from record import FOUR_BIT, RECIPES, Row, Rows, Table

Tables = dict[str, Table]
Lines = Iterable[Sequence[str]]

BLOCKS: dict[str, Callable[[Tables], str]] = {}
FP8_IN_TORCH = [recipe for recipe in RECIPES if recipe != "mxfp8"]
BANDS = {"up to 16": range(1, 17), "17 to 128": range(17, 129), "129 to 512": range(129, 513)}
MID_BANDS = {"48 to 128": range(48, 129), "129 to 256": range(129, 257), "257 to 640": range(257, 641)}


def markdown(headings: Sequence[str], *rows: Sequence[str]) -> str:
    first, *others = (f"| {' | '.join(row)} |" for row in (headings, *rows))
    return "\n".join([first, "|---" * len(headings) + "|", *others])


def source(tables: Tables, name: str) -> str:
    if name not in tables:
        return f"<sub>Not measured yet: `make benchmarks ONLY={name}`</sub>"
    table = tables[name]
    parts = [table["card"], *(" ".join(pair) for pair in table["versions"].items()), f"commit {table['commit']}"]
    controls = [abs(row["control"] / row["BF16"] - 1) for row in table["figures"].values() if "control" in row]
    noise = f"; control within {max(controls):.1%}" if controls else ""
    _, is_drawn, seed = table["method"].partition("; seed ")
    setting = f" SEED={seed}" if is_drawn else ""
    return f"<sub>{', '.join(parts)}{noise}: `make benchmarks ONLY={name}{setting}`</sub>"


def block(function: Callable[[Tables], str]) -> Callable[[Tables], str]:
    BLOCKS[function.__name__] = function
    return function


def table_block(function: Callable[[Rows], Lines]) -> Callable[[Rows], Lines]:
    """For the table of the function's name. It yields the headings and then the rows."""
    name = function.__name__

    def text(tables: Tables) -> str:
        grid = f"{markdown(*function(tables[name]['figures']))}\n\n" if name in tables else ""
        return grid + source(tables, name)

    BLOCKS[name] = text
    return function


def cell(row: Row, *columns: str, style: str = ".1f") -> str:
    return " / ".join(format(row[column], style) for column in columns if column in row)


def speeds(rows: Rows, peer: str, ours: str) -> list[float]:
    return [row[peer] / row[ours] for row in rows.values() if peer in row]


def mean(ratios: Sequence[float]) -> str:
    return f"{statistics.geometric_mean(ratios):.2f}" if ratios else ""


def mean_and_worst(ratios: Sequence[float]) -> str:
    return f"{mean(ratios)} ({min(ratios):.2f})" if ratios else ""


def summary(row: Row, column: str = "mean", worst: str = "worst") -> str:
    return f"{row[column]:.2f} ({row[worst]:.2f})" if column in row else ""


def span(values: Iterable[float], style: str = ".2f") -> str:
    ordered = sorted(values)
    return " to ".join(dict.fromkeys(format(value, style) for value in (ordered[0], ordered[-1])))


def in_band(rows: Rows, band: range) -> Rows:
    return {size: row for size, row in rows.items() if int(size.split("x")[0]) in band}


def worst_shape(rows: Rows, peer: str, ours: str) -> str:
    return min(rows, key=lambda size: rows[size][peer] / rows[size][ours])


def measured(tables: Tables, *names: str) -> str:
    commits: dict[str, dict[str, None]] = {}
    for name in names:
        commits.setdefault(tables[name]["card"], {})[tables[name]["commit"]] = None
    return " and ".join(f"{card} at commit{'s' * (len(of) > 1)} {', '.join(of)}" for card, of in commits.items())


@block
def headline(tables: Tables) -> str:
    columns = {
        "Decode `linear`": ("decode", "{} linear"),
        "Prefill `matmul`": ("prefill", "{} matmul"),
        "`grouped_matmul`": ("grouped", "{}"),
        "Training an MLP": ("training", "{}"),
    }
    rows = (
        (recipe, *(mean(speeds(tables[name]["figures"], "BF16", own.format(recipe))) for name, own in columns.values()))
        for recipe in RECIPES
    )
    where = measured(tables, *(name for name, _ in columns.values()))
    note = f"Geometric means over model-sized GEMMs, on {where}. See [shapes and method](docs/performance.md)."
    return f"{markdown(('Speed over BF16', *columns), *rows)}\n\n<sub>{note}</sub>"


@block
def peers(tables: Tables) -> str:
    rows = {name: table["figures"] for name, table in tables.items()}
    library = (speeds(rows["prefill"], f"torch {recipe}", f"{recipe} matmul") for recipe in FP8_IN_TORCH)
    compiled = {name: row["compiled ms"] for name, row in rows["training_compiled"].items()}
    torchao = [ms / compiled[name.split()[1]] for name, ms in compiled.items() if name.startswith("torchao")]
    host = rows["host"]["matmul"]
    lines = [
        ("decode `linear`", "Humming", [row["mean"] for row in rows["humming"].values()], "humming"),
        ("prefill `matmul`", "`torch._scaled_mm`", list(map(statistics.geometric_mean, library)), "prefill"),
        ("blockwise, plain and grouped", "DeepGEMM", speeds(rows["deep_gemm"], "DeepGEMM", "blockwise"), "deep_gemm"),
        ("compiled training", "torchao", torchao, "training_compiled"),
        ("`quantize`", "`torch.compile`", [row["mean"] for row in rows["cast"].values()], "cast"),
        (
            "an eager decode `matmul`, on the host",
            "`torch._scaled_mm`",
            [host["torch tensorwise"] / host[r] for r in RECIPES],
            "host",
        ),
    ]
    return markdown(
        ("Ours", "Beside", "Speed", "Measured on"),
        *((ours, peer, span(ratios), measured(tables, name)) for ours, peer, ratios, name in lines if ratios),
    )


@table_block
def decode(rows: Rows) -> Lines:
    yield "M x N x K", "BF16", "torch's tensorwise", *RECIPES
    for size, row in rows.items():
        ours = (cell(row, f"{recipe} matmul", f"{recipe} linear") for recipe in RECIPES)
        yield size, cell(row, "BF16"), cell(row, "torch tensorwise"), *ours
    for peer, title, call in (("torch tensorwise", "torch", "matmul"), ("BF16", "BF16", "linear")):
        ratios = (speeds(rows, peer, f"{recipe} {call}") for recipe in RECIPES)
        yield f"**`{call}`, x {title}**", "", "", *map(mean_and_worst, ratios)


@table_block
def humming(rows: Rows) -> Lines:
    yield "", *rows
    yield "`linear`, x Humming", *map(summary, rows.values())


@table_block
def prefill(rows: Rows) -> Lines:
    mxfp8 = {"mxfp8": "mxfp8 matmul", "mxfp8 `linear`": "mxfp8 linear", "mxfp8, not prepared": "mxfp8 unprepared"}
    yield "M x N x K", "BF16", *FP8_IN_TORCH, *mxfp8
    for size, row in rows.items():
        beside = (cell(row, f"{recipe} matmul", f"torch {recipe}") for recipe in FP8_IN_TORCH)
        yield size, cell(row, "BF16"), *beside, *(cell(row, column) for column in mxfp8.values())
    ours = [*(f"{recipe} matmul" for recipe in FP8_IN_TORCH), *mxfp8.values()]
    yield "**x BF16**", "", *(mean_and_worst(speeds(rows, "BF16", column)) for column in ours)
    yield "**x torch**", "", *(mean_and_worst(speeds(rows, f"torch {column.split()[0]}", column)) for column in ours)


@table_block
def sustained(rows: Rows) -> Lines:
    yield "M x N x K", "BF16", *RECIPES
    for size, row in rows.items():
        yield size, cell(row, "BF16"), *(cell(row, recipe, f"torch {recipe}") for recipe in RECIPES)


@table_block
def prefill_cases(rows: Rows) -> Lines:
    yield "Case", "Speed"
    yield from ((title, summary(row)) for title, row in rows.items())


@table_block
def real_tensors(rows: Rows) -> Lines:
    return prefill_cases(rows)


@table_block
def refill(rows: Rows) -> Lines:
    columns = {
        "BF16": "BF16",
        "Re-based weight": "mxfp8",
        "The same graph, refilled": "mxfp8 refilled",
        "Captured again": "mxfp8 recaptured",
    }
    yield "M x N x K", *columns
    yield from ((size, *(cell(row, column) for column in columns.values())) for size, row in rows.items())


@table_block
def grouped(rows: Rows) -> Lines:
    yield "M x N x K in groups", "BF16", *RECIPES, "Copying the weights"
    for size, row in rows.items():
        yield size, cell(row, "BF16"), *(cell(row, r, f"torch {r}") for r in RECIPES), cell(row, "copy")
    yield "**x BF16**", "", *(mean_and_worst(speeds(rows, "BF16", recipe)) for recipe in RECIPES), ""
    yield "**x torch**", "", *(mean_and_worst(speeds(rows, f"torch {recipe}", recipe)) for recipe in RECIPES), ""


@table_block
def deep_gemm(rows: Rows) -> Lines:
    yield "", "blockwise, x DeepGEMM"
    for title, in_groups in (("the prefill shapes", False), ("the equal groups", True)):
        chosen = {size: row for size, row in rows.items() if (" in " in size) == in_groups}
        yield title, mean_and_worst(speeds(chosen, "DeepGEMM", "blockwise"))


def beside_bf16(heading: str, rows: Rows) -> Lines:
    recipes = [recipe for recipe in (*RECIPES, *FOUR_BIT) if any(recipe in row for row in rows.values())]
    yield heading, "BF16", *recipes
    yield from ((title, *(cell(row, column) for column in ("BF16", *recipes))) for title, row in rows.items())
    yield "**x BF16**", "", *(mean_and_worst(speeds(rows, "BF16", recipe)) for recipe in recipes)


@table_block
def portable(rows: Rows) -> Lines:
    return beside_bf16("M x N x K, in groups", rows)


@table_block
def portable_moe(rows: Rows) -> Lines:
    return moe(rows)


@table_block
def four_bit(rows: Rows) -> Lines:
    return beside_bf16("M x N x K", rows)


@table_block
def four_bit_moe(rows: Rows) -> Lines:
    return beside_bf16("Layer, tokens", rows)


@table_block
def moe(rows: Rows) -> Lines:
    return beside_bf16("Layer, tokens", rows)


@table_block
def moe_models(rows: Rows) -> Lines:
    return moe(rows)


@table_block
def moe_memory(rows: Rows) -> Lines:
    yield "Layer, tokens", *next(iter(rows.values()))
    yield from ((title, *(f"{megabytes:.0f}" for megabytes in row.values())) for title, row in rows.items())


@table_block
def swiglu_mlp(rows: Rows) -> Lines:
    return beside_bf16("Tokens x width x hidden", rows)


@table_block
def expert_training(rows: Rows) -> Lines:
    yield "", "Step, ms", "x compiled BF16", "Peak MB"
    for name, row in rows.items():
        if name != "control":
            yield name, f"{row['us'] / 1e3:.2f}", f"{rows['BF16']['us'] / row['us']:.2f}", cell(row, "MB", style=".0f")


@table_block
def expert_loss(rows: Rows) -> Lines:
    yield "", "Held-out loss"
    yield from ((name, cell(row, "loss", style=".4f") + cell(row, "rise", style="+.2%")) for name, row in rows.items())


@table_block
def load_memory(rows: Rows) -> Lines:
    sizes = ("BF16 MB", "FP8 MB", "largest tensor MB", "peak MB")
    yield "Model", *sizes, "Peak beyond FP8, in largest tensors"
    for title, row in rows.items():
        yield title, *(cell(row, size, style=".0f") for size in sizes), cell(row, "wide tensors over FP8")


@table_block
def moe_model(rows: Rows) -> Lines:
    yield "", "The fastest BF16, us", "blockwise, us", "x BF16"
    for title, row in rows.items():
        yield title, f"{row['speed'] * row['blockwise']:.0f}", f"{row['blockwise']:.0f}", f"{row['speed']:.2f}"


@table_block
def dense_model(rows: Rows) -> Lines:
    yield "", "BF16, us", *(f"{recipe}, x BF16" for recipe in RECIPES)
    for title, row in rows.items():
        yield title, f"{row['BF16']:.0f}", *(f"{row['BF16'] / row[recipe]:.2f}" for recipe in RECIPES)


@table_block
def titan_training(rows: Rows) -> Lines:
    yield "", "Final loss", "Beside BF16"
    yield from ((name, f"{row['final loss']:.4f}", f"{row['rise']:+.2%}") for name, row in rows.items())


@table_block
def training(rows: Rows) -> Lines:
    yield "Tokens x width x hidden", "BF16, ms", *(f"{recipe}, x BF16" for recipe in RECIPES)
    for size, row in rows.items():
        yield size, f"{row['BF16'] / 1e3:.2f}", *(f"{row['BF16'] / row[recipe]:.2f}" for recipe in RECIPES)


@table_block
def training_sizes(rows: Rows) -> Lines:
    yield "Tokens x width x hidden", "BF16, ms", *(f"{recipe}, x BF16" for recipe in RECIPES)
    for size, row in rows.items():
        yield size, *(cell(row, column, style=".2f") for column in ("BF16 ms", *RECIPES))


@table_block
def training_compiled(rows: Rows) -> Lines:
    yield "", "Compiled, ms", "x compiled BF16", "Peak MB, eager / compiled", "The same, if the caller holds the input"
    for name, row in rows.items():
        ms, peaks = (
            row["compiled ms"],
            (cell(row, f"eager {mb}", f"compiled {mb}", style=".0f") for mb in ("MB", "MB held")),
        )
        yield name, f"{ms:.2f}", f"{rows['BF16']['compiled ms'] / ms:.2f}", *peaks


@table_block
def training_example(rows: Rows) -> Lines:
    yield "", "Held-out loss", "Tokens/s", "MFU"
    for name, row in rows.items():
        loss = cell(row, "loss", style=".4f") + cell(row, "rise", style="+.2%")
        yield name, loss, f"{round(row['tokens/s'], -3):,.0f}", cell(row, "MFU", style=".0%")


@table_block
def other_shapes(rows: Rows) -> Lines:
    columns = {**{f"{recipe}, x torch": recipe for recipe in RECIPES}, "mxfp8, x BF16": "mxfp8 x BF16"}
    yield "M", "Shapes", *columns
    for title, band in BANDS.items():
        chosen = in_band(rows, band).values()
        yield title, str(len(chosen)), *(mean_and_worst([row[own] for row in chosen]) for own in columns.values())


def drawn_linear(rows: Rows, bands: dict[str, range]) -> Lines:
    yield "M", "Shapes", *(f"{recipe}, x BF16" for recipe in RECIPES)
    for title, chosen in ({title: in_band(rows, band) for title, band in bands.items()} | {"**all**": rows}).items():
        yield title, str(len(chosen)), *(mean_and_worst(speeds(chosen, "BF16", recipe)) for recipe in RECIPES)
    yield "The worst shape", "", *(worst_shape(rows, "BF16", recipe) for recipe in RECIPES)


@table_block
def mid_rows(rows: Rows) -> Lines:
    return drawn_linear(rows, MID_BANDS)


@table_block
def any_rows(rows: Rows) -> Lines:
    return drawn_linear(rows, {})


@table_block
def deep_gemm_drawn(rows: Rows) -> Lines:
    columns = "DeepGEMM", "blockwise"
    yield "Shapes", "blockwise, x DeepGEMM", "The worst shape"
    yield str(len(rows)), mean_and_worst(speeds(rows, *columns)), worst_shape(rows, *columns)


@table_block
def routes(rows: Rows) -> Lines:
    yield "Backend and suite", "Speed", *RECIPES
    for title, row in rows.items():
        beside_torch = [summary(row, recipe, f"{recipe} worst") for recipe in RECIPES]
        beside_bf16 = [cell(row, f"{recipe} x BF16", style=".2f") for recipe in RECIPES]
        yield (title, "x torch", *beside_torch) if any(beside_torch) else (title, "x BF16", *beside_bf16)
        if any(beside_torch) and any(beside_bf16):
            yield "", "x BF16", *beside_bf16


@table_block
def cast(rows: Rows) -> Lines:
    yield "Scaling", "x compiled", "8192x7168, us", "Of copy bandwidth"
    for kind, row in rows.items():
        yield kind, summary(row), cell(row, "us"), cell(row, "share", style=".0%")


@table_block
def host(rows: Rows) -> Lines:
    yield "Call", *RECIPES, "BF16", "`torch._scaled_mm`"
    for call, row in rows.items():
        yield call, *(cell(row, r, f"{r} out=") for r in RECIPES), cell(row, "BF16"), cell(row, "torch tensorwise")


@table_block
def host_training(rows: Rows) -> Lines:
    yield "Call", *RECIPES, "BF16"
    for call, row in rows.items():
        yield call, *(cell(row, column, style=".0f") for column in (*RECIPES, "BF16"))


@block
def training_host_cost(tables: Tables) -> str:
    (row,) = tables["host_training"]["figures"].values()
    return span((row[recipe] / row["BF16"] for recipe in RECIPES), ".1f")


@table_block
def first_calls(rows: Rows) -> Lines:
    yield "Call", "Seconds"
    yield from ((call, cell(row, "s")) for call, row in rows.items())


@table_block
def new_counts(rows: Rows) -> Lines:
    yield "Call", *RECIPES, "BF16"
    yield from (
        (f"`{call}`", *(cell(row, own, style=".2f") for own in (*RECIPES, "BF16"))) for call, row in rows.items()
    )


@table_block
def empty_cache(rows: Rows) -> Lines:
    yield "Weight", "Seconds in all", "Stalls over 50 ms", "The longest, s"
    yield from ((own, cell(row, "s"), f"{row['stalls']:.0f}", cell(row, "longest, s")) for own, row in rows.items())


@table_block
def after_warmup(rows: Rows) -> Lines:
    yield "Layer", "`warmup`, s", "Median call, ms", "Slowest call, ms"
    for layer, row in rows.items():
        yield layer, cell(row, "warmup, s"), cell(row, "median call, ms", style=".2f"), cell(row, "slowest, ms")


def exponent(value: float) -> str:
    return f"{value:.1e}".replace("e-0", "e-")


@table_block
def error_against_k(rows: Rows) -> Lines:
    yield "`precision`", "Recipes (the worst of)", "Data", *(f"K = {k}" for k in next(iter(rows.values())))
    for title, row in rows.items():
        precision, *others = title.split(", ")
        yield f'`"{precision}"`', *others, *map(exponent, row.values())


@table_block
def guard(rows: Rows) -> Lines:
    yield "Layers", "Product", "Products with a flag", "Error at prefill size", "Error of 16 rows, at decode"
    for title, row in rows.items():
        flagged = f"{row['with a flag']:.0f} of {row['products']:.0f}"
        yield *title.split(", "), flagged, exponent(row["prefill"]), exponent(row["decode"])


@table_block
def converted_model(rows: Rows) -> Lines:
    yield "Text", "Activations", "BF16's loss", *RECIPES
    for title, row in rows.items():
        yield *title.split("; "), cell(row, "loss", style=".3f"), *(cell(row, r, style=".1%") for r in RECIPES)


@table_block
def converted_books(rows: Rows) -> Lines:
    return converted_model(rows)


@block
def usual_loss_rise(tables: Tables) -> str:
    row = next(iter(tables["converted_books"]["figures"].values()))
    return span((row[recipe] for recipe in RECIPES), ".1%")


@block
def worst_loss_rise(tables: Tables) -> str:
    rows = (row for name in ("converted_model", "converted_books") for row in tables[name]["figures"].values())
    return f"{max(row[recipe] for row in rows for recipe in RECIPES):.1%}"


@table_block
def convert(rows: Rows) -> Lines:
    yield "bf16 weights", "To blockwise", "From there to compressed-tensors"
    for title, row in rows.items():
        yield title, *(f"{row[f'{step} s']:.1f} s, {row[f'{step} MB']:.0f} MB" for step in ("recipe", "format"))


@block
def convert_layer(tables: Tables) -> str:
    return f"{max(row['peak over layer'] for row in tables['convert_layer']['figures'].values()):.1f}"
