"""Puts tables into their places in docs/performance/README.md."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"
PAGE = DOCS / "performance/README.md"


def write_atomically(path: Path, text: str) -> None:
    draft = path.with_name(path.name + ".new")
    draft.write_text(text)
    draft.replace(path)


def fill(tables: dict[str, str], page: Path = PAGE) -> None:
    """Replaces what stands between <!-- table NAME --> and <!-- end -->."""
    text = page.read_text()
    for name, table in tables.items():
        place = re.search(f"<!-- table {re.escape(name)} -->\n(.*?)<!-- end -->", text, re.DOTALL)
        if not place:
            raise SystemExit(f"{page} has no place for the table {name}.")
        text = f"{text[: place.start(1)]}\n{table}\n{text[place.end(1) :]}"
    write_atomically(page, text)
