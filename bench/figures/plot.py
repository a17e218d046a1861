"""Draws the plot that the README shows: Kiln's speed against M, beside ggml's."""

import math
from html import escape

from runs import Result, Setting

TYPES = ("q4_0", "q4_k", "q6_k", "q8_0")
COLOURS = {"kiln": "#c2410c", "ggml": "#475569"}
WIDTH, TOP, BOTTOM, LEFT = 210, 70, 230, 44


def _text(x: float, y: float, text: str, anchor: str = "middle", colour: str = "#222") -> str:
    place = f'x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}"'
    return f'<text {place} fill="{colour}">{escape(text)}</text>'


def _rate(result: Result, contender: str) -> float:
    standing = result.standing(contender)
    return result.rate(standing["seconds"]["median"]) if standing else 0


def _panel(name: str, results: list[Result], left: float, ceiling: float) -> list[str]:
    rows = [int(one.name.split("/")[1].split("x")[0]) for one in results]
    xs = [left + 14 + (WIDTH - 48) * math.log(m) / math.log(max(*rows, 2)) for m in rows]
    parts = [_text(left + WIDTH / 2 - 10, TOP - 14, name.upper())]
    parts += [_text(x, BOTTOM + 16, str(m)) for x, m in zip(xs, rows, strict=True)]
    for contender, colour in COLOURS.items():
        ys = [BOTTOM - (BOTTOM - TOP) * _rate(one, contender) / ceiling for one in results]
        points = list(zip(xs, ys, strict=True))
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
        parts.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts += [f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3" fill="{colour}"/>' for x, y in points]
    return parts


def plot(setting: Setting, cpu: str) -> str | None:
    """An SVG, if the setting has results for every type."""
    panels = {name: setting.matching(rf"{name}/\d+x4096x4096") for name in TYPES}
    if not all(panels.values()):
        return None
    highest = max(
        _rate(one, who) for results in panels.values() for one in results for who in COLOURS
    )
    step = 10 ** math.floor(math.log10(highest))
    step = step if highest / step > 2.5 else step / 2
    ticks = math.ceil(highest / step)
    right = LEFT + WIDTH * len(TYPES)
    title = f"GOP/s on cold 4096x4096 weights ({cpu}, {setting.title})"
    parts = [
        '<rect width="100%" height="100%" fill="#fff"/>',
        _text(8, 22, title, "start"),
        _text(right - 60, 22, "● Kiln", "end", COLOURS["kiln"]),
        _text(right - 8, 22, "● ggml", "end", COLOURS["ggml"]),
        _text(right / 2, BOTTOM + 38, "M, the rows of activations"),
    ]
    for tick in range(ticks + 1):
        y = BOTTOM - (BOTTOM - TOP) * tick / ticks
        parts.append(f'<path d="M{LEFT} {y:.0f}H{right - 8}" stroke="#ddd"/>')
        parts.append(_text(LEFT - 6, y + 4, f"{tick * step:g}", "end"))
    for index, (name, results) in enumerate(panels.items()):
        parts += _panel(name, results, LEFT + index * WIDTH, ticks * step)
    head = f'viewBox="0 0 {right} {BOTTOM + 50}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {head}>', *parts, "</svg>\n"])
