"""Where ./dev llama puts things, and how a program is run with and without the plug-in."""

import os
from pathlib import Path

ROOT = Path(__file__).parents[2]
LLAMA = ROOT / ".deps/llama"
MODELS = ROOT / ".deps/gguf"
PLUGIN = ROOT / "build/libggml-kiln.so"


def environment(with_kiln: bool) -> dict[str, str]:
    loaders = ("LD_PRELOAD", "GGML_BACKEND_PATH")
    stock = {name: value for name, value in os.environ.items() if name not in loaders}
    return stock | {"LD_PRELOAD": str(PLUGIN)} if with_kiln else stock
