"""Moves a small PyTorch model onto Kiln."""

import torch

import kiln.torch

torch.manual_seed(0)
model = torch.nn.Sequential(
    torch.nn.Conv2d(3, 16, 3), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(1024, 10)
).eval()
images = torch.rand(2, 3, 10, 10)

with torch.inference_mode():
    before = model(images)
    print(kiln.torch.convert(model, weights="q8_0"))
    torch.testing.assert_close(model(images), before, atol=0.01, rtol=0)
