"""Prints the perplexity, memory and speed of converted models beside stock PyTorch's f32."""

import argparse
import concurrent.futures
import ctypes
import gc
import multiprocessing
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import real_models
import speed
import torch
from real_models import GPT2, LANGUAGE_MODELS, MINILM, RESNET, SMOLLM, short
from tables import heading, row

import kiln.torch

# How much each type may raise the perplexity.
PERPLEXITY_LIMITS = {"f32": 1.0001, "q8_0": 1.05, "q4_0": 1.35}


def converted(name: str, weights: str) -> Any:
    model = real_models.load(name)
    kiln.torch.convert(model, weights)
    return model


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


def main() -> None:
    parts = ("perplexity", "memory", "speed", "f32", "4-bit", "loading")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, help="speed stands for the three after it")
    parser.add_argument("--models", default="", help="a regular expression, for f32 and loading")
    parser.add_argument("--compile", action="store_true", help="also race torchao when compiled")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    chosen = {None: parts, "speed": parts[3:]}.get(arguments.only, [arguments.only])
    names = [name for name in real_models.MODELS if re.search(arguments.models, name)]
    if not names:
        parser.error(f"--models matches none of {', '.join(real_models.MODELS)}")
    missed = []
    with torch.inference_mode():
        for check in (perplexity, memory):
            if check.__name__ in chosen and not all(list(check())):
                missed.append(check.__name__)
    # Speed fails nothing, since a busy machine would.
    with torch.no_grad():
        if "f32" in chosen:
            speed.whole_models(names, arguments.rounds)
        if "4-bit" in chosen:
            speed.four_bits(arguments.rounds, arguments.compile)
        if "loading" in chosen:
            usual = [GPT2, SMOLLM, MINILM, RESNET]
            speed.loading(names if arguments.models else usual, arguments.rounds)
    if missed:
        sys.exit(f"Past its limit: {', '.join(missed)}")


if __name__ == "__main__":
    main()
