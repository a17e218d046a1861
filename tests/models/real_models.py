"""The published models that the tests and measurements run, and their inputs."""

import math
import statistics
from pathlib import Path
from typing import Any

import torch
import transformers

GPT2 = "openai-community/gpt2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
FLAN_T5 = "google/flan-t5-small"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RESNET = "timm/resnet18.a1_in1k"
LANGUAGE_MODELS = (GPT2, SMOLLM)

# Every Debian system has it.
TEXT = Path("/usr/share/common-licenses/GPL-3")

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def load(name: str) -> Any:
    """In f32, whatever the checkpoint holds."""
    if name == RESNET:
        import timm  # Slow to import, and the language models do without it.

        return timm.create_model(f"hf_hub:{name}", pretrained=True).eval()
    kind = transformers.AutoModelForCausalLM if name in LANGUAGE_MODELS else transformers.AutoModel
    if name == FLAN_T5:
        kind = transformers.AutoModelForSeq2SeqLM
    return kind.from_pretrained(name, dtype=torch.float32).eval()


def tokens(name: str, rows: int, length: int) -> torch.Tensor:
    """The start of TEXT, with runs of white space made single spaces."""
    text = " ".join(TEXT.read_text().split())
    ids = transformers.AutoTokenizer.from_pretrained(name)(text).input_ids
    return torch.tensor(ids[: rows * length]).view(rows, length)


def perplexity(model: Any, rows: torch.Tensor) -> float:
    return math.exp(statistics.mean(model(ids, labels=ids).loss.item() for ids in rows[:, None]))


def images(count: int) -> torch.Tensor:
    """Seeded patches of colour, which differ more in their classes than white noise does."""
    coarse = torch.randn(count, 3, 12, 12, generator=torch.Generator().manual_seed(0))
    return torch.nn.functional.interpolate(coarse, size=224, mode="bicubic")
