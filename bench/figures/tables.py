"""Makes the Markdown tables of the manual, each under the name of its place there."""

import re
from collections.abc import Callable, Sequence
from statistics import fmean, geometric_mean, median

from runs import Result, Setting
from targets import STRETCH_GOALS, TARGETS, Target

Cell = Callable[[Result], str]


def markdown(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines) if rows else ""


def _number(value: float) -> str:
    return f"{value:.0f}" if value >= 99.5 else f"{value:.1f}"


def _target_of(name: str) -> Target | None:
    return next((one for one in TARGETS if re.match(one.cases, name) and not one.of_mean), None)


def _names(settings: list[Setting], pattern: str) -> list[str]:
    return list(dict.fromkeys(one.name for each in settings for one in each.matching(pattern)))


def _speed(result: Result) -> str:
    details = [_number(result.rate())]
    if result.share is not None:
        details.append(f"{result.share:.0%}{'m' if result.outcome['bound_by_memory'] else ''}")
    ratio = f"{result.ratio:.2f}x" if result.ratio else "alone"
    if (target := _target_of(result.name)) and not target.met_by(result):
        ratio = f"**{ratio}**"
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
        goal = target.text() if (target := _target_of(name)) else ""
        rows.append([f"`{name}`", ", ".join(rivals), goal, *_cells(settings, name, _speed)])
    spreads = [one.spread for each in settings for one in each.matching(pattern) if one.rival]
    if not spreads:
        return ""
    table = markdown(["Case", "Rival", "Target", *(each.title for each in settings)], rows)
    spread = f"±{median(spreads):.1%} in the median case, ±{max(spreads):.0%} at most"
    return f"{table}\nSpread: {spread}.\n"


def _verdict(target: Target, setting: Setting) -> str:
    results = [
        one for one in setting.matching(target.cases) if target.measure.read(one) is not None
    ]
    values = [target.measure.read(one) or 0.0 for one in results]
    if not values:
        return ""
    lower_is_better = target.measure.lower_is_better
    mean = fmean(values) if lower_is_better else geometric_mean(values)
    if target.of_mean:
        return target.show(mean) if target.reached(mean) else f"**{target.show(mean)}**"
    met = sum(map(target.met_by, results))
    count = f"{met}/{len(results)}" if met == len(results) else f"**{met}/{len(results)}**"
    worst = max(values) if lower_is_better else min(values)
    return f"{target.show(mean)} ({target.show(worst)}) {count}"


def _verdicts(settings: list[Setting], targets: list[Target]) -> str:
    rows = [[one.title, one.text(), *(_verdict(one, each) for each in settings)] for one in targets]
    header = ["Cases", "Target", *(each.title for each in settings)]
    return markdown(header, [row for row in rows if any(row[2:])])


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
        "Block formats, M = 128 and 512": r"(q\d_.|nbits4)/(128|512)x",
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
        "blocks": _speeds(settings, r"(q\d_.|nbits4)/"),
        "half": _speeds(settings, "b?f16/"),
        "fast-math": _grid([s for s in settings if s.isa != "avx2"], r"bf16/\d+x4096", _others),
        "between": _between(settings),
        "errors": _grid(single, r"(q\d_.|nbits4|b?f16)/16x4096x", _errors),
        "f32": _speeds(settings, "(packed|oneshot|cold)"),
        "small": _speeds(settings, "(small-|batch)"),
        "int8": _speeds(settings, "int8-"),
        "int8-peers": _grid(settings, "int8-bell/", _others),
        "int8-errors": _grid(
            [s for s in single if s.isa == "avx2"], "int8-.*/128x768x768", _errors
        ),
        "fused": _grid(settings, "fused-", lambda one: f"{one.figure('extra time %'):+.1f}%"),
        "conv": _speeds(settings, "(conv|depthwise)"),
        "packing": _speeds(settings, "pack8?-"),
        "first-call": _grid(settings, "first-call/", _first_call),
        "baked-k": _grid(settings, "baked-k/", _speed),
        "portable": _grid(settings, "portable/", _speed),
        "past-budget": _grid(settings, "past-budget/", _speed),
        "scaling": _scaling(settings),
        "stretch-goals": _verdicts(settings, STRETCH_GOALS),
        "targets": _verdicts(settings, TARGETS),
    }
    return {name: table for name, table in made.items() if table}
