"""Prints the perplexity, memory and speed of converted models beside stock PyTorch's f32."""

import argparse
import concurrent.futures
import ctypes
import gc
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import real_models
import torch
from real_models import LANGUAGE_MODELS, MINILM, RESNET

import kiln.torch

# How much each type may raise the perplexity.
PERPLEXITY_LIMITS = {"f32": 1.0001, "q8_0": 1.05, "q4_0": 1.35}
DECODED_TOKENS = 8


def converted(name: str, weights: str) -> Any:
    model = real_models.load(name)
    kiln.torch.convert(model, weights)
    return model


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def heading(title: str, *columns: str) -> None:
    print(f"\n{title}\n")
    row(*columns)
    print("|---" * len(columns) + "|")


def short(name: str) -> str:
    return name.split("/")[1]


def perplexity() -> Iterator[bool]:
    heading(
        f"Perplexity on the first 4 x 512 tokens of {real_models.TEXT}. "
        "In q4_0 models, here and below, the tied output head is q8_0.",
        "Model",
        "PyTorch",
        *PERPLEXITY_LIMITS,
    )
    for name in LANGUAGE_MODELS:
        windows = real_models.tokens(name, 4, 512)
        figures = []
        for weights in (None, *PERPLEXITY_LIMITS):
            model = converted(name, weights) if weights else real_models.load(name)
            figures.append(real_models.perplexity(model, windows))
        row(short(name), *(f"{figure:.3f}" for figure in figures))
        for figure, limit in zip(figures[1:], PERPLEXITY_LIMITS.values(), strict=True):
            yield figure <= figures[0] * limit


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def weigh(name: str, weights: str) -> tuple[int, kiln.torch.Report]:
    """What a loaded and converted model adds to the resident memory of a fresh process."""
    converted(name, weights)  # Brings in the code that loading and converting need.
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    before = resident_bytes()
    model = real_models.load(name)
    report = kiln.torch.convert(model, weights)
    for parameter in model.parameters():
        parameter.detach().sum()  # A mapped checkpoint is resident only where it has been read.
    return resident_bytes() - before, report


def memory() -> Iterator[bool]:
    heading(
        "Resident memory after conversion, MiB",
        "Model",
        "Weights",
        "Packed size",
        "Resident",
        "Ratio",
        "Apart: embeddings, norms, biases",
    )
    cases = [(name, "f32") for name in (*LANGUAGE_MODELS, MINILM, RESNET)] + [
        (name, "q4_0") for name in LANGUAGE_MODELS
    ]
    spawn = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        for name, weights in cases:
            total, report = pool.submit(weigh, name, weights).result()
            resident = total - report.unpacked_bytes
            ratio = resident / report.packed_bytes
            packed, held, apart = (
                f"{size / 2**20:.1f}"
                for size in (report.packed_bytes, resident, report.unpacked_bytes)
            )
            row(short(name), weights, packed, held, f"{ratio:.2f}", apart)
            yield ratio <= 1.1


# Runs a model once, and returns the seconds that count.
Workload = Callable[[Any], float]


def timed(*inputs: torch.Tensor, **options: Any) -> Workload:
    def run(model: Any) -> float:
        start = time.perf_counter()
        model(*inputs, **options)
        return time.perf_counter() - start

    return run


def decoding(ids: torch.Tensor) -> Workload:
    def run(model: Any) -> float:
        cache = model(ids[:, :-DECODED_TOKENS], logits_to_keep=1).cache
        steps = ids[:, -DECODED_TOKENS:].split(1, dim=1)
        return statistics.mean(timed(token, cache=cache)(model) for token in steps)

    return run


def race(name: str, models: dict[str, Any], work: str, workload: Workload, rounds: int) -> None:
    """The models take turns, in an order that flips, so that drift and noise fall on all alike."""
    times: dict[str, list[float]] = {weights: [] for weights in models}
    for turn in range(-2, rounds):
        for weights in list(models)[:: 1 if turn % 2 else -1]:
            seconds = workload(models[weights])
            if turn >= 0:
                times[weights].append(seconds)
    stock = times.pop("stock")
    for weights, ours in times.items():
        low, middle, high = statistics.quantiles([a / b for a, b in zip(stock, ours, strict=True)])
        milliseconds = (f"{statistics.median(each) * 1e3:.1f}" for each in (stock, ours))
        row(short(name), work, weights, *milliseconds, f"{middle:.2f}x ({low:.2f}-{high:.2f})")


def speed(rounds: int) -> None:
    heading(
        f"Speed against PyTorch {torch.__version__} on {torch.get_num_threads()} thread(s): "
        f"medians of {rounds} alternating rounds",
        "Model",
        "Work",
        "Weights",
        "PyTorch, ms",
        "Kiln, ms",
        "Speed-up (quartiles)",
    )
    for name in (*LANGUAGE_MODELS, MINILM, RESNET):
        types = ("f32", "q4_0") if name in LANGUAGE_MODELS else ("f32",)
        models = {"stock": real_models.load(name)} | {
            weights: converted(name, weights) for weights in types
        }
        if name in LANGUAGE_MODELS:
            race(
                name,
                models,
                "decode, a token",
                decoding(real_models.tokens(name, 1, 16 + DECODED_TOKENS)),
                rounds,
            )
            race(
                name,
                models,
                "prefill, 128 tokens",
                timed(real_models.tokens(name, 1, 128), logits_to_keep=1),
                rounds,
            )
        elif name == MINILM:
            for rows, length in ((1, 32), (8, 128)):
                race(
                    name,
                    models,
                    f"{rows} x {length} tokens",
                    timed(real_models.tokens(name, rows, length)),
                    rounds,
                )
        else:
            image = real_models.images(1)
            race(name, models, "an image", timed(image), rounds)
            # PyTorch's faster layout, for both.
            models["stock"].to(memory_format=torch.channels_last)
            race(
                name,
                models,
                "an image, channels last",
                timed(image.to(memory_format=torch.channels_last)),
                rounds,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("perplexity", "memory", "speed"))
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    missed = []
    with torch.inference_mode():
        for check in (perplexity, memory):
            if arguments.only in (None, check.__name__) and not all(list(check())):
                missed.append(check.__name__)
        # Speed fails nothing, since a busy machine would.
        if arguments.only in (None, "speed"):
            speed(arguments.rounds)
    if missed:
        sys.exit(f"Past its limit: {', '.join(missed)}")


if __name__ == "__main__":
    main()
