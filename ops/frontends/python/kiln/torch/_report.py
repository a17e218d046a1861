"""What convert says that it did."""

import collections
import dataclasses
from collections.abc import Iterable


def _tally(kinds: Iterable[str], joint: str) -> str:
    counts = collections.Counter(kinds)
    return ", ".join(f"{counts[kind]}{joint}{kind}" for kind in sorted(counts))


@dataclasses.dataclass
class Report:
    """What convert did. The keys are names of modules."""

    __module__ = "kiln.torch"

    converted: dict[str, str] = dataclasses.field(default_factory=dict)  # To which weight type.
    left_alone: dict[str, str] = dataclasses.field(default_factory=dict)  # And why.
    packed_bytes: int = 0
    unpacked_bytes: int = 0  # The parameters that remain, such as embeddings, norms and biases.
    # Modules that run on Kiln without a matrix of their own, and what each is.
    also_taken: dict[str, str] = dataclasses.field(default_factory=dict)
    fused: dict[str, str] = dataclasses.field(default_factory=dict)  # What each layer also applies.
    # Kiln's share of the multiplications in matrix products, convolutions and attention.
    share: float = 0.0
    # The shares of the modules in which PyTorch does the rest.
    rest: dict[str, float] = dataclasses.field(default_factory=dict)
    is_counted: bool = False  # Whether the shares come from an example, or from the weights' sizes.

    def __str__(self) -> str:
        lines = [
            f"Converted layers: {_tally(self.converted.values(), ' to ') or 'none'}. "
            f"{self.packed_bytes / 2**20:.1f} MiB are packed, "
            f"and {self.unpacked_bytes / 2**20:.1f} MiB of other parameters remain."
        ]
        if self.also_taken:
            lines.append(f"Also on Kiln: {_tally(self.also_taken.values(), ' x ')}.")
        if self.fused:
            lines.append(f"Fused into layers: {_tally(self.fused.values(), ' x ')}.")
        basis = "counted on the example" if self.is_counted else "judged by the weights' sizes"
        lines.append(f"Kiln does {self.share:.1%} of the multiplications, {basis}.")
        by_reason = collections.defaultdict(list)
        for name, why in self.left_alone.items():
            by_reason[why].append(name)
        for why, names in by_reason.items():
            others = f" and {len(names) - 1} more" if names[1:] else ""
            share = sum(self.rest.get(name, 0) for name in names)
            cost = f" That is {share:.2%} of the multiplications." if share else ""
            lines.append(f"Left {names[0] or 'the model'}{others} alone: {why}.{cost}")
        return "\n".join(lines)
