"""Finds the inner loops of machine code, and asks llvm-mca how long they take."""

import re
import subprocess
from collections.abc import Callable

# Instructions by their address, in order.
Listing = dict[int, str]
# Enough for the start of a run not to matter.
MODELLED_INSTRUCTIONS = 12000


def output_of(*command: str, given: bytes = b"") -> bytes:
    return subprocess.run(command, input=given, stdout=subprocess.PIPE, check=True).stdout


def disassemble(binary: bytes, *options: str) -> Listing:
    """Of an object file."""
    text = output_of("llvm-objdump-19", "-d", "--no-show-raw-insn", *options, "-", given=binary)
    lines = re.findall(r"(?m)^ *([0-9a-f]+):\s+(.*)$", text.decode())
    return {int(at, 16): re.sub(r"\s+(# |//).*", "", line) for at, line in lines}


def disassemble_bytes(code: bytes, triple: str) -> Listing:
    source = f".byte {','.join(map(str, code))}\n"
    if triple == "aarch64":  # Bytes would be marked as data.
        words = (code[at : at + 4] for at in range(0, len(code), 4))
        source = "".join(f".inst {int.from_bytes(word, 'little')}\n" for word in words)
    return disassemble(
        output_of("llvm-mc-19", f"--triple={triple}", "--filetype=obj", given=source.encode())
    )


def branch_target(instruction: str) -> int | None:
    branch = re.match(r"(?:j\w+|b|b\.\w+|cbn?z|tbn?z)\s.*?0x([0-9a-f]+) <", instruction)
    return int(branch[1], 16) if branch else None


def inner_loop(listing: Listing, weight: Callable[[list[str]], int]) -> Listing:
    """The heaviest of the loops that hold no other loop with any weight."""
    loops = [
        {at: instruction for at, instruction in listing.items() if top <= at <= end}
        for end, last in listing.items()
        if (top := branch_target(last)) is not None and top < end
    ]
    loops = [loop for loop in loops if weight(list(loop.values())) > 0]
    return max(
        (loop for loop in loops if not any(other.keys() < loop.keys() for other in loops)),
        key=lambda loop: weight(list(loop.values())),
    )


def trace(loop: Listing, turns: int, period: Callable[[list[str]], int]) -> list[str]:
    """Some turns of a loop. A stretch that a branch can skip runs once in its period."""
    executed = []
    for turn in range(1, turns + 1):
        resume = 0
        for at, instruction in loop.items():
            if at < resume:
                continue
            executed.append(instruction)
            target = branch_target(instruction)
            if target is not None and at < target <= max(loop):
                stretch = [text for address, text in loop.items() if at < address < target]
                resume = 0 if turn % period(stretch) == 0 else target
    return executed


def cycles(instructions: list[str], triple: str, cpu: str) -> float:
    """For one run through them, among many."""
    iterations = max(4, MODELLED_INSTRUCTIONS // len(instructions))
    lines = [re.sub(r"0x[0-9a-f]+ <.*", "top", instruction) for instruction in instructions]
    report = output_of(
        "llvm-mca-19",
        f"--mtriple={triple}",
        f"--mcpu={cpu}",
        f"--iterations={iterations}",
        "--all-views=false",
        "--summary-view",
        given="\n".join(["top:", *lines, ""]).encode(),
    )
    return int(re.findall(rb"Total Cycles: +(\d+)", report)[0]) / iterations
