"""Times converted models beside stock PyTorch and torchao."""

import copy
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import real_models
import torch
from real_models import CONVOLUTIONAL, MODELS, SMOLLM, short
from tables import heading, row

import kiln.torch

DECODED_TOKENS = 8

# Runs a model once, and returns the seconds that count.
Workload = Callable[[Any], float]


def seconds_of(work: Callable[..., object], *inputs: Any, **options: Any) -> float:
    start = time.perf_counter()
    _result = work(*inputs, **options)  # Freeing it is not timed.
    return time.perf_counter() - start


def one_call(arguments: dict[str, Any]) -> Workload:
    return lambda model: seconds_of(model, **arguments)


def decoding(name: str) -> Workload:
    ids = real_models.tokens(name, 1, 16 + DECODED_TOKENS)
    caches: dict[Any, Any] = {}

    def run(model: Any) -> float:
        if model not in caches:
            caches[model] = model(ids[:, :-DECODED_TOKENS], logits_to_keep=1).cache
        cache = copy.deepcopy(caches[model])
        steps = ids[:, -DECODED_TOKENS:].clone().split(1, dim=1)
        return statistics.mean(seconds_of(model, token, cache=cache) for token in steps)

    return run


def race(models: dict[str, Any], workload: Workload, rounds: int) -> dict[str, list[float]]:
    """The models take turns, in an order that flips, so that drift and noise fall on all alike."""
    times: dict[str, list[float]] = {label: [] for label in models}
    for turn in range(-1, rounds):
        for label in list(models)[:: 1 if turn % 2 else -1]:
            seconds = workload(models[label])
            if turn >= 0:
                times[label].append(seconds)
    return times


def milliseconds(times: list[float]) -> str:
    return f"{statistics.median(times) * 1e3:.1f}"


def ratio(theirs: list[float], ours: list[float]) -> float:
    return statistics.median(a / b for a, b in zip(theirs, ours, strict=True))


def converted(stock: Any, weights: str = "f32", **options: Any) -> tuple[Any, kiln.torch.Report]:
    model = copy.deepcopy(stock)
    return model, kiln.torch.convert(model, weights, **options)


def whole_models(names: list[str], rounds: int) -> None:
    heading(
        f"f32 against eager PyTorch {torch.__version__} on {torch.get_num_threads()} thread(s): "
        f"medians of {rounds} alternating rounds",
        *("Model", "Work", "On Kiln", "PyTorch, ms", "Kiln, ms", "Speed-up", "With fast_math"),
    )
    speed_ups, shares = [], []
    for name in names:
        stock, (work, arguments) = real_models.load(name), real_models.example(name)
        model, report = converted(stock, example=arguments)
        models = {"stock": stock, "kiln": model}
        if name in CONVOLUTIONAL:
            models["fast"] = converted(stock, fast_math=True)[0]
        else:
            shares.append(report.share)

        def measure(work: str, workload: Workload, share: str = "") -> None:
            times = race(models, workload, rounds)  # noqa: B023
            speed_ups.append(ratio(times["stock"], times["kiln"]))
            fast = f"{ratio(times['stock'], times['fast']):.2f}x" if "fast" in times else ""
            both = (milliseconds(times[label]) for label in ("stock", "kiln"))
            row(short(name), work, share, *both, f"{speed_ups[-1]:.2f}x", fast)  # noqa: B023

        measure(work, one_call(arguments), f"{report.share:.1%}")
        if MODELS[name] == "AutoModelForCausalLM":
            measure("decoding, a token", decoding(name))
        elif name in (real_models.RESNET, real_models.RESNET_50):
            # PyTorch's faster layout, for both.
            layout = {"memory_format": torch.channels_last}
            for each in models.values():
                each.to(**layout)
            measure("channels last", one_call({k: v.to(**layout) for k, v in arguments.items()}))
    print(
        f"\nThe least speed-up is {min(speed_ups):.2f}x (target 1), and the geometric mean "
        f"{statistics.geometric_mean(speed_ups):.2f}x (1.2). The least share of a transformer's "
        f"multiplications is {min(shares, default=1):.1%} (95%)."
    )


def torchao_models(stock: Any, compiles: bool) -> dict[str, Any]:
    """Those of torchao's ways for the CPU that its wheel has kernels for."""
    from torchao import quantization
    from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig

    ways = {
        "int4 weights, bf16": (PrototypeInt4WeightOnlyConfig(group_size=64), torch.bfloat16),
        "int8 weights, bf16": (quantization.Int8WeightOnlyConfig(), torch.bfloat16),
        "int8 both, f32": (quantization.Int8DynamicActivationInt8WeightConfig(), torch.float32),
    }
    models = {}
    for label, (config, dtype) in ways.items():
        models[f"torchao, {label}"] = model = copy.deepcopy(stock).to(dtype)
        quantization.quantize_(model, config)
        if compiles:
            models[f"torchao, {label}, compiled"] = compiled = copy.deepcopy(model)
            compiled.compile()
    return models


def four_bits(rounds: int, compiles: bool) -> None:
    heading(
        f"{short(SMOLLM)} in q4_0, whose head is q8_0: medians of {rounds} alternating rounds",
        *("Runs on", "Decoding, ms", "Kiln's speed-up", "Prefill of 128, ms", "Kiln's speed-up"),
    )
    stock = real_models.load(SMOLLM)
    peers = torchao_models(stock, compiles)
    models = {"Kiln": converted(stock, "q4_0")[0], "PyTorch, f32": stock, **peers}
    workloads = (decoding(SMOLLM), one_call(real_models.example(SMOLLM)[1]))
    results = [race(models, workload, rounds) for workload in workloads]
    for label in models:
        cells = [(milliseconds(t[label]), f"{ratio(t[label], t['Kiln']):.2f}x") for t in results]
        row(label, *cells[0], *cells[1])
    least = [min(ratio(times[label], times["Kiln"]) for label in peers) for times in results]
    print(
        "\nThe targets against f32 are 3.5x and 2.2x. Against torchao's fastest, the speed-ups are "
        f"{least[0]:.2f}x and {least[1]:.2f}x (1.5)."
    )


def loading(names: list[str], rounds: int) -> None:
    heading(
        "Loading a saved model, against Path.read_bytes, from the page cache (target: at most 2x)",
        *("Model", "Weights", "MiB", "Reading, ms", "Loading, ms", "Ratio"),
    )
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.kiln"
        for name in names:
            model, weights = real_models.load(name), "f32" if name in CONVOLUTIONAL else "q4_0"
            kiln.torch.convert(model, weights)
            kiln.torch.save(model, path)
            reads, loads = [], []
            for _ in range(rounds):
                reads.append(seconds_of(path.read_bytes))
                loads.append(seconds_of(kiln.torch.load, real_models.blank(name, model), path))
            size = f"{path.stat().st_size / 2**20:.0f}"
            both = milliseconds(reads), milliseconds(loads)
            row(short(name), weights, size, *both, f"{ratio(loads, reads):.2f}x")
