"""Every relative link, and every path of the tree in backticks, leads somewhere."""

import re
import tempfile
import unittest
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FOLDERS = ("core", "jit", "storage", "ops", "tests", "bench", "docs", ".ci")
SOURCE_NAME = r"[\w/-]+\.(h|cc|c|inc|cmake|py|md)"


def prose(page: Path) -> str:
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text())


def anchors(page: Path) -> set[str]:
    """As GitHub makes them."""
    headings = re.findall(r"(?m)^#+ (.*)$", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page: Path) -> Iterator[str]:
    for link in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page))):
        if re.match(r"\w+:", link):
            continue
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield link


def broken_paths(page: Path, tree: list[str]) -> Iterator[str]:
    """A path may leave out its first folders, as those of the page on testing do."""
    for word in re.findall(r"`([\w./-]+)`", prose(page)):
        is_path = re.fullmatch(SOURCE_NAME, word) or ("/" in word and word.split("/")[0] in FOLDERS)
        if is_path and not any(path.endswith("/" + word.rstrip("/")) for path in tree):
            yield word


class ReferencesTest(unittest.TestCase):
    def setUp(self) -> None:
        paths = [*ROOT.iterdir(), *(one for name in FOLDERS for one in (ROOT / name).rglob("*"))]
        self.tree = [f"/{path.relative_to(ROOT)}" for path in paths]
        self.pages = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]

    def test_every_reference_leads_somewhere(self) -> None:
        broken = [
            f"{page.relative_to(ROOT)}: {reference}"
            for page in self.pages
            for reference in (*broken_links(page), *broken_paths(page, self.tree))
        ]
        self.assertFalse(broken, "\n" + "\n".join(broken))

    def test_broken_references_are_found(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            page = Path(folder) / "page.md"
            page.write_text(
                "# A `b`\n[1](#a-b) [2](page.md#c) [3](gone.md) `ops/kiln.h` `ops/gone/` `gone.cc`"
            )
            self.assertEqual(list(broken_links(page)), ["page.md#c", "gone.md"])
            self.assertEqual(list(broken_paths(page, self.tree)), ["ops/gone/", "gone.cc"])


if __name__ == "__main__":
    unittest.main()
