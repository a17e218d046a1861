"""Makes the Markdown tables of the manual, each under the name of its place there."""

from collections.abc import Callable, Sequence
from statistics import geometric_mean, median

from runs import Result, Setting

Cell = Callable[[Result], str]

# Patterns match the start of a case's name.
BLOCK_FORMATS = r"([it]?q\d_\w+|mxfp4|nbits\d)"
ONE_ROW = "/1x"
MORE_ROWS = r"/(?!1x)\d"
# The summary's classes, after two for each type of LLM weights.
CLASSES = {
    "f32, large and prefill, prepacked": "packed/",
    "f32, large and prefill, one shot": "oneshot",
    "f32 from DRAM, M = 1": r"cold-\w+" + ONE_ROW,
    "f32 from DRAM, prepacked, M = 4 to 16": "cold-packed" + MORE_ROWS,
    "f32, small and batched": "(small-|batch/)",
    "f32, random shapes": "random/",
    "int8, prefill": "int8-(bell|uniform)/",
    "int8 from DRAM, M = 1": r"int8-cold-\w+" + ONE_ROW,
    "int8 from DRAM, M = 4 to 16": r"int8-cold-\w+" + MORE_ROWS,
    "Dense convolution, channels last": "conv/[^g]*$",
    "Depthwise convolution, 3x3 and 5x5": "depthwise/",
    "Convolution in groups of 2 to 16 channels": "groups/",
    "Convolution, random shapes": "conv-random/",
    "Convolution, channels first": r"(conv|depthwise)-first/",
    "Transposed convolution": "transposed",
    "3x3 convolution with `fast_math`": "winograd/",
}


def markdown(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines) if rows else ""


def _number(value: float) -> str:
    return f"{value:.0f}" if value >= 99.5 else f"{value:.1f}"


def _names(settings: list[Setting], pattern: str) -> list[str]:
    return list(dict.fromkeys(one.name for each in settings for one in each.matching(pattern)))


def _speed(result: Result) -> str:
    details = [_number(result.rate())]
    if result.share is not None:
        details.append(f"{result.share:.0%}{'m' if result.outcome['bound_by_memory'] else ''}")
    ratio = f"{result.ratio:.2f}x" if result.ratio else "alone"
    return f"{ratio} ({', '.join(details)}){' BUSY' if result.outcome['disturbed'] else ''}"


def _cells(settings: list[Setting], name: str, cell: Cell) -> list[str]:
    return [cell(each.results[name]) if name in each.results else "" for each in settings]


def _grid(settings: list[Setting], pattern: str, cell: Cell) -> str:
    settings = [each for each in settings if each.matching(pattern)]
    rows = [[f"`{name}`", *_cells(settings, name, cell)] for name in _names(settings, pattern)]
    return markdown(["Case", *(each.title for each in settings)], rows)


def _speeds(settings: list[Setting], pattern: str) -> str:
    settings = [each for each in settings if each.matching(pattern)]
    rows = []
    for name in _names(settings, pattern):
        rivals = dict.fromkeys(filter(None, _cells(settings, name, lambda one: one.rival)))
        rows.append([f"`{name}`", ", ".join(rivals), *_cells(settings, name, _speed)])
    spreads = [one.spread for each in settings for one in each.matching(pattern) if one.rival]
    if not spreads:
        return ""
    table = markdown(["Case", "Rival", *(each.title for each in settings)], rows)
    spread = f"±{median(spreads):.1%} in the median case, ±{max(spreads):.0%} at most"
    return f"{table}\nSpread: {spread}.\n"


def summary(settings: list[Setting]) -> str:
    """For each class of cases, the geometric mean of the ratios and the worst of them."""

    def cell(setting: Setting, pattern: str) -> str:
        ratios = [one.ratio for one in setting.matching(pattern) if one.ratio]
        return f"{geometric_mean(ratios):.2f}x ({min(ratios):.2f}x)" if ratios else ""

    classes = {}
    for name in _names(settings, f"({BLOCK_FORMATS}|b?f16)/"):
        weights = name.split("/")[0]
        classes[f"`{weights}`, M = 1"] = weights + ONE_ROW
        classes[f"`{weights}`, M = 4 to 512"] = weights + MORE_ROWS
    rows = []
    for title, pattern in (classes | CLASSES).items():
        rivals = {one.rival for each in settings for one in each.matching(pattern)} - {""}
        if rivals:
            cells = (cell(each, pattern) for each in settings)
            rows.append([title, ", ".join(sorted(rivals)), *cells])
    return markdown(["Cases", "Fastest peer", *(each.title for each in settings)], rows)


def _limits(settings: list[Setting]) -> str:
    rows = []
    for each in settings:
        limits = each.conditions["limits"]
        peaks = dict(limits["operations_per_second"])  # Those that are unknown are absent.
        rates = [peaks.get(arithmetic) for arithmetic in ("f32", "int8", "narrow")]
        rates.append(limits["dram_bytes_per_second"])
        rows.append([each.title, *(_number(rate / 1e9) if rate else "" for rate in rates)])
    return markdown(["Setting", "f32 GFLOP/s", "8-bit GOP/s", "4-bit GOP/s", "DRAM GB/s"], rows)


def _conditions(settings: list[Setting]) -> str:
    notes = {
        each.isa: {"cpu": each.conditions["cpu"], **each.conditions["notes"]}
        for each in reversed(settings)
    }
    isas = sorted(notes)
    keys = dict.fromkeys(key for isa in isas for key in notes[isa])
    return markdown(
        ["", *isas], [[key, *(notes[isa].get(key, "") for isa in isas)] for key in keys]
    )


def _between(settings: list[Setting]) -> str:
    def ratios(setting: Setting, suite: str) -> str:
        return ", ".join(f"{one.ratio:.2f}" for one in setting.matching(f"between/{suite}/"))

    suites = dict.fromkeys(name.split("/")[1] for name in _names(settings, "between/"))
    rows = [[f"`{suite}`", *(ratios(each, suite) for each in settings)] for suite in suites]
    return markdown(["Weights", *(each.title for each in settings)], rows)


def _errors(result: Result) -> str:
    errors = sorted(result.outcome["figures"].items(), key=lambda item: "kiln" not in item[0])
    return ", ".join(f"{name.removesuffix(' error')} {error:.2g}" for name, error in errors)


def _first_call(result: Result) -> str:
    times = [
        f"{one['name']} {result.rate(one['seconds']['median']):.0f}"
        for one in result.outcome["fastest"]
    ]
    each = result.figure("us_per_kernel") or 0
    return f"{', '.join(times)}; {result.figure('kernels'):.0f} x {each:.0f}"


def _others(result: Result) -> str:
    ratios = [f"{one['name']} {one['ratio']['median']:.2f}" for one in result.outcome["fastest"]]
    return ", ".join(ratios[1:])


def _shares(result: Result) -> str:
    figures = result.outcome["figures"]
    return (
        f"{figures['gain']:.1f}x of {figures['even gain']:.0f}x; "
        f"{figures['of allowed']:.2f} at {figures['at shares']:.0f}"
    )


def _scaling(settings: list[Setting]) -> str:
    alone = {each.isa: each for each in settings if each.threads == 1}
    pairs = [(alone[each.isa], each) for each in settings if each.threads > 1 and each.isa in alone]

    def gain(one: Setting, more: Setting, pattern: str) -> str:
        gains = [
            one.results[result.name].seconds / result.seconds
            for result in more.matching(pattern)
            if result.name in one.results
        ]
        return f"{geometric_mean(gains):.2f}x ({min(gains):.2f}x)" if gains else ""

    classes = {
        "f32 large and prefill": "packed/",
        "int8 prefill": "int8-bell/",
        "Block formats, M = 128 and 512": BLOCK_FORMATS + "/(128|512)x",
        "Dense convolution": "conv/[^g]*$",
    }
    rows = [[title, *(gain(*pair, cases) for pair in pairs)] for title, cases in classes.items()]
    return markdown(["Cases", *(more.title for _, more in pairs)], [r for r in rows if any(r[1:])])


def tables(settings: list[Setting]) -> dict[str, str]:
    """Those for which there are results."""
    single = [each for each in settings if each.threads == 1]
    made = {
        "conditions": _conditions(settings),
        "limits": _limits(settings),
        "blocks": _speeds(settings, BLOCK_FORMATS + "/"),
        "half": _speeds(settings, "b?f16/"),
        "fast-math": _grid([s for s in settings if s.isa != "avx2"], r"bf16/\d+x4096", _others),
        "between": _between(settings),
        "errors": _grid(single, f"({BLOCK_FORMATS}|b?f16)/16x4096x", _errors),
        "f32": _speeds(settings, "(packed|oneshot|cold)"),
        "small": _speeds(settings, "(small-|batch)"),
        "int8": _speeds(settings, "int8-"),
        "int8-peers": _grid(settings, "int8-bell/", _others),
        "int8-errors": _grid(
            [s for s in single if s.isa == "avx2"], "int8-.*/128x768x768", _errors
        ),
        "fused": _grid(settings, "fused-", lambda one: f"{one.figure('extra time %'):+.1f}%"),
        "conv": _speeds(settings, "(conv(?!-random)|depthwise|groups|transposed|winograd)"),
        "packing": _speeds(settings, "pack8?-"),
        "first-call": _grid(settings, "first-call/", _first_call),
        "baked-k": _grid(settings, "baked-k/", _speed),
        "portable": _grid(settings, "portable/", _speed),
        "past-budget": _grid(settings, "past-budget/", _speed),
        "scaling": _scaling(settings),
        "shares": _grid(single, "shares/", _shares),
    }
    return {name: table for name, table in made.items() if table}
