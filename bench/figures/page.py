"""Writes one CPU's figures into docs/performance, and leaves those of the others."""

import re
from pathlib import Path

FOLDER = Path(__file__).parents[2] / "docs/performance"
TEMPLATE = Path(__file__).with_name("results-page.md.in")
AFTER_SUMMARIES = "<!-- further CPUs -->"


def stem_of(cpu: str) -> str:
    return "-".join(re.findall("[a-z0-9]+", cpu.lower()))


def write_atomically(path: Path, text: str) -> None:
    draft = path.with_name(path.name + ".new")
    draft.write_text(text)
    draft.replace(path)


def filled(text: str, tables: dict[str, str]) -> str:
    """Replaces what stands between <!-- table NAME --> and <!-- end -->."""
    for name, table in tables.items():
        place = re.search(f"<!-- table {re.escape(name)} -->\n(.*?)<!-- end -->", text, re.DOTALL)
        if not place:
            raise SystemExit(f"The page has no place for the table {name}.")
        text = f"{text[: place.start(1)]}\n{table}\n{text[place.end(1) :]}"
    return text


def write(
    cpu: str, summary: str, tables: dict[str, str], picture: str | None, folder: Path = FOLDER
) -> None:
    """The tables go on the CPU's own page, and the summary on the front page."""
    stem = stem_of(cpu)
    page, front_page = folder / f"{stem}.md", folder / "README.md"
    results = page.read_text() if page.exists() else TEMPLATE.read_text().replace("@CPU@", cpu)
    front = front_page.read_text()
    if f"<!-- table {stem} -->" not in front:
        section = f"### {cpu}\n\n[Every case]({stem}.md)\n\n<!-- table {stem} -->\n<!-- end -->\n\n"
        front = front.replace(AFTER_SUMMARIES, section + AFTER_SUMMARIES)
    if picture:
        tables = tables | {"plot": f"![Kiln's and ggml's speed against M]({stem}.svg)\n"}
    results, front = filled(results, tables), filled(front, {stem: summary})
    if picture:
        write_atomically(folder / f"{stem}.svg", picture)
    write_atomically(page, results)
    write_atomically(front_page, front)
