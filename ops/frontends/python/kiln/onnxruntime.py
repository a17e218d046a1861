"""Runs stock ONNX Runtime's sessions on Kiln, as a plug-in execution provider."""

import pathlib
import re

import onnxruntime

from . import _arguments

__all__ = ["PROVIDER", "add_to"]

PROVIDER = "KilnExecutionProvider"

_OLDEST_VERSION = (1, 24)
_LIBRARY = pathlib.Path(__file__).with_name("libkiln_onnxruntime.so")

if tuple(map(int, re.findall(r"\d+", onnxruntime.__version__))) < _OLDEST_VERSION:
    raise ImportError(
        f"Kiln needs ONNX Runtime 1.24 or later, but this is {onnxruntime.__version__}. "
        "Run: pip install --upgrade onnxruntime"
    )
if not _LIBRARY.exists():
    raise ImportError(
        "This Kiln was built without ONNX Runtime's headers, so it lacks the execution provider. "
        "They are in conda-forge's onnxruntime-cpp. Set KILN_ONNXRUNTIME_INCLUDE_DIR to the folder "
        "of onnxruntime_c_api.h, and build again."
    )


def _devices() -> list[object]:
    return [device for device in onnxruntime.get_ep_devices() if device.ep_name == PROVIDER]


def add_to(session_options: onnxruntime.SessionOptions, fast_math: bool = False) -> None:
    """Makes the sessions that are created with these options run on Kiln."""
    fast_math = _arguments.flag("fast_math", fast_math)
    if not _devices():
        onnxruntime.register_execution_provider_library(PROVIDER, str(_LIBRARY))
    session_options.add_provider_for_devices(_devices()[:1], {"fast_math": str(int(fast_math))})
