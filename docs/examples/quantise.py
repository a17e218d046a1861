"""Quantises a layer, saves it, and runs it from the file's mapping."""

import tempfile
from pathlib import Path

import numpy as np

import kiln

random = np.random.default_rng(0)
x = random.standard_normal((4, 768), np.float32)
w = random.standard_normal((3072, 768), np.float32)  # NxK, as PyTorch stores it.

with tempfile.TemporaryDirectory() as folder:
    path = Path(folder) / "layer.kiln"
    kiln.save(path, {"up": kiln.pack(w.T, "q8_0")})
    y = kiln.matmul(x, kiln.load(path)["up"], activation="relu")

exact = np.maximum(x @ w.T, 0)
error = np.linalg.norm(y - exact) / np.linalg.norm(exact)
print(f"relative error: {error:.2%}")
assert error < 0.01
