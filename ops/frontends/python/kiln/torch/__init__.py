"""Runs a PyTorch model on Kiln, for inference on the CPU: convert it, save it and load it."""

from . import _operators as _operators
from ._classes import _blank as _blank
from ._conv import Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d
from ._convert import convert
from ._embedding import Embedding
from ._experts import _Stack as _Stack
from ._linear import Linear
from ._loading import load
from ._report import Report
from ._saving import save
from ._transformers import _AttentionConfig as _AttentionConfig

__all__ = [
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "Embedding",
    "Linear",
    "Report",
    "convert",
    "load",
    "save",
]
