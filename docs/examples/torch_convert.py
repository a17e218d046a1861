"""Moves a small PyTorch model onto Kiln, saves it, and loads it again."""

import tempfile
from pathlib import Path

import torch

import kiln.torch


def build() -> torch.nn.Module:
    return torch.nn.Sequential(
        torch.nn.Conv2d(3, 16, 3), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(1024, 10)
    )


torch.manual_seed(0)
model = build().eval()
images = torch.rand(2, 3, 10, 10)

with torch.inference_mode(), tempfile.TemporaryDirectory() as folder:
    before = model(images)
    print(kiln.torch.convert(model, weights="q8_0", example=images))
    torch.testing.assert_close(model(images), before, atol=0.01, rtol=0)

    path = Path(folder) / "model.kiln"
    kiln.torch.save(model, path)
    with torch.device("meta"):  # It takes no memory for weights.
        blank = build()
    assert torch.equal(kiln.torch.load(blank, path)(images), model(images))
