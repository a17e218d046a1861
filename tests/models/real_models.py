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
MPNET = "sentence-transformers/all-mpnet-base-v2"
BERT = "google-bert/bert-base-uncased"
WHISPER = "openai/whisper-tiny"
WAV2VEC = "facebook/wav2vec2-base-960h"
VIT = "google/vit-base-patch16-224"
DINO = "facebook/dinov2-small"
DETR = "facebook/detr-resnet-50"
RESNET = "timm/resnet18.a1_in1k"
RESNET_50 = "microsoft/resnet-50"
EXPERTS = "ibm-granite/granite-3.1-1b-a400m-instruct"
EXPERTS_LAYERS = 4  # Of its 24, which would take 5 GB in f32.
LANGUAGE_MODELS = (GPT2, SMOLLM)

# The class that loads each.
MODELS = {
    GPT2: "AutoModelForCausalLM",
    SMOLLM: "AutoModelForCausalLM",
    EXPERTS: "AutoModelForCausalLM",
    FLAN_T5: "AutoModelForSeq2SeqLM",
    MINILM: "AutoModel",
    MPNET: "AutoModel",
    BERT: "AutoModelForMaskedLM",
    WHISPER: "AutoModelForSpeechSeq2Seq",
    WAV2VEC: "AutoModelForCTC",
    VIT: "AutoModelForImageClassification",
    DINO: "AutoModel",
    DETR: "AutoModelForObjectDetection",
    RESNET: "timm",
    RESNET_50: "AutoModelForImageClassification",
}
CONVOLUTIONAL = (DETR, RESNET, RESNET_50)

# Every Debian system has it.
TEXT = Path("/usr/share/common-licenses/GPL-3")

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def short(name: str) -> str:
    return name.split("/")[1] + (f", {EXPERTS_LAYERS} layers" if name == EXPERTS else "")


def load(name: str) -> Any:
    """In f32, whatever the checkpoint holds."""
    if name == RESNET:
        import timm  # Slow to import, and the language models do without it.

        return timm.create_model(f"hf_hub:{name}", pretrained=True).eval()
    changes = {"num_hidden_layers": EXPERTS_LAYERS} if name == EXPERTS else {}
    kind = getattr(transformers, MODELS[name])
    return kind.from_pretrained(name, dtype=torch.float32, **changes).eval()


def blank(name: str, model: Any) -> Any:
    """One of the same architecture, without weights."""
    with torch.device("meta"):
        if name == RESNET:
            import timm

            return timm.create_model(model.pretrained_cfg["architecture"])
        return getattr(transformers, MODELS[name]).from_config(model.config)


def tokens(name: str, rows: int, length: int) -> torch.Tensor:
    """The start of TEXT, with runs of white space made single spaces."""
    text = " ".join(TEXT.read_text().split())
    ids = transformers.AutoTokenizer.from_pretrained(name)(text).input_ids
    return torch.tensor(ids[: rows * length]).view(rows, length)


def perplexity(model: Any, rows: torch.Tensor) -> float:
    return math.exp(statistics.mean(model(ids, labels=ids).loss.item() for ids in rows[:, None]))


def images(count: int, size: int = 224) -> torch.Tensor:
    """Seeded patches of colour, which differ more in their classes than white noise does."""
    coarse = torch.randn(count, 3, 12, 12, generator=torch.Generator().manual_seed(0))
    return torch.nn.functional.interpolate(coarse, size=size, mode="bicubic")


def example(name: str) -> tuple[str, dict[str, Any]]:
    """A description, and the arguments of one call."""
    random = torch.Generator().manual_seed(0)
    if name == WHISPER:
        features = torch.randn(1, 80, 3000, generator=random) / 2
        start = torch.tensor([[50258, 50259, 50359, 50363]])
        return "30 s of sound", {"input_features": features, "decoder_input_ids": start}
    if name == WAV2VEC:
        return "2 s of sound", {"input_values": torch.randn(1, 32000, generator=random)}
    if name in (VIT, DINO, *CONVOLUTIONAL):
        size = 320 if name == DETR else 224
        return f"an image of {size}", {"x" if name == RESNET else "pixel_values": images(1, size)}
    ids = tokens(name, 1, 128)
    if name == FLAN_T5:
        return "128 + 32 tokens", {"input_ids": ids, "decoder_input_ids": ids[:, :32]}
    if MODELS[name] == "AutoModelForCausalLM":
        return "prefill, 128 tokens", {"input_ids": ids, "logits_to_keep": 1}
    return "128 tokens", {"input_ids": ids}


def answer(model: Any, arguments: dict[str, Any]) -> torch.Tensor:
    """Its logits, or else its last hidden state."""
    result = model(**arguments)
    return result if isinstance(result, torch.Tensor) else result[0]
