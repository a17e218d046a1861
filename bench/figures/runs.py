"""Reads the runs that kiln_bench saves."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass
class Result:
    """One case of one run."""

    name: str
    outcome: dict[str, Any]

    def standing(self, contender: str) -> dict[str, Any] | None:
        return next((one for one in self.outcome["fastest"] if one["name"] == contender), None)

    @property
    def seconds(self) -> float:
        return float(self.outcome["fastest"][0]["seconds"]["median"])

    @property
    def rival(self) -> str:
        return str(self.outcome["rival"]["name"]) if self.outcome["rival"] else ""

    @property
    def ratio(self) -> float | None:
        """The rival's time over Kiln's."""
        return float(self.outcome["rival"]["ratio"]["median"]) if self.rival else None

    @property
    def spread(self) -> float:
        """Half the distance between the ratio's quartiles, as a share of the ratio."""
        ratio = self.outcome["rival"]["ratio"]
        return float((ratio["high"] - ratio["low"]) / 2 / ratio["median"])

    @property
    def share(self) -> float | None:
        share: float | None = self.outcome["share_of_limit"]
        return share

    def figure(self, name: str) -> float | None:
        figures: dict[str, float] = self.outcome["figures"]
        return figures.get(name)

    def rate(self, seconds: float | None = None) -> float:
        """In GOP/s or GB/s; or in microseconds, for a case that counts no work."""
        seconds = seconds or self.seconds
        work = self.outcome["operations"] or self.outcome["bytes"]
        return float(work / seconds / 1e9 if work else seconds * 1e6)


@dataclass
class Setting:
    """All that was measured with one ISA and number of threads."""

    isa: str
    threads: int
    conditions: dict[str, Any] = field(default_factory=dict)
    results: dict[str, Result] = field(default_factory=dict)

    @property
    def title(self) -> str:
        return f"{self.isa}, {self.threads} thread{'s' if self.threads > 1 else ''}"

    def matching(self, pattern: str) -> list[Result]:
        return [result for name, result in self.results.items() if re.match(pattern, name)]


def load(paths: Iterable[Path]) -> list[Setting]:
    """A later file's result replaces an earlier one's for the same case and setting."""
    settings: dict[tuple[str, int], Setting] = {}
    for path in paths:
        try:
            run = json.loads(path.read_text())
            key = (run["isa"], run["threads"])
            setting = settings.setdefault(key, Setting(*key))
            for one in run.pop("results"):
                setting.results[one["name"]] = Result(one["name"], one["outcome"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise SystemExit(f"{path} is not a run that kiln_bench saved: {error}") from error
        setting.conditions = run
    return [settings[key] for key in sorted(settings)]
