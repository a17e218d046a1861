"""Downloads SmolLM2-135M-Instruct, converts it to GGUF and has llama.cpp quantise it."""

import argparse
import json
import subprocess
from pathlib import Path
from typing import Any

import gguf
import huggingface_hub
import numpy as np
import safetensors
from architecture import Shape, draft_of, write_all
from installation import LLAMA, MODELS
from numpy.typing import NDArray

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"


def download(name: str) -> bytes:
    return Path(huggingface_hub.hf_hub_download(REPOSITORY, name)).read_bytes()


def shape_of(config: dict[str, Any]) -> Shape:
    return Shape(
        layers=config["num_hidden_layers"],
        width=config["hidden_size"],
        feed_forward=config["intermediate_size"],
        heads=config["num_attention_heads"],
        kv_heads=config["num_key_value_heads"],
        vocabulary=config["vocab_size"],
        tied=config["tie_word_embeddings"],
        context=config["max_position_embeddings"],
        rope_base=config["rope_theta"],
        norm_epsilon=config["rms_norm_eps"],
    )


def describe_tokenizer(writer: gguf.GGUFWriter) -> None:
    tokenizer = json.loads(download("tokenizer.json"))
    settings = json.loads(download("tokenizer_config.json"))
    ids, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    tokens = sorted(ids, key=ids.get)
    special = {token["content"] for token in tokenizer["added_tokens"] if token["special"]}
    kinds = gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([kinds.CONTROL if each in special else kinds.NORMAL for each in tokens])
    writer.add_token_merges([each if isinstance(each, str) else " ".join(each) for each in merges])
    writer.add_bos_token_id(ids[settings["bos_token"]])
    writer.add_eos_token_id(ids[settings["eos_token"]])
    writer.add_add_bos_token(False)
    writer.add_chat_template(settings["chat_template"])


def widen(tensor: dict[str, Any]) -> NDArray[np.float32]:
    if tensor["dtype"] != "BF16":
        raise SystemExit(f"{REPOSITORY} now has a tensor of {tensor['dtype']}, not BF16.")
    bits = np.frombuffer(tensor["data"], np.uint16).astype(np.uint32) << 16
    return bits.view(np.float32).reshape(tensor["shape"])


def interleave_halves(weight: NDArray[np.float32], heads: int) -> NDArray[np.float32]:
    """The checkpoint rotates a head's two halves together, and llama.cpp its neighbouring rows."""
    return weight.reshape(heads, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)


def convert(path: Path) -> None:
    shape = shape_of(json.loads(download("config.json")))
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_name(REPOSITORY.partition("/")[2])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    shape.describe(writer)
    describe_tokenizer(writer)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, shape.layers)
    rotated_heads = {"attn_q": shape.heads, "attn_k": shape.kv_heads}
    for source, tensor in sorted(safetensors.deserialize(download("model.safetensors"))):
        name = names.get_name(source, try_suffixes=[".weight"])
        weight = widen(tensor)
        if heads := rotated_heads.get(name.split(".")[-2]):
            weight = interleave_halves(weight, heads)
        writer.add_tensor(name, weight if weight.ndim == 1 else weight.astype(np.float16))
    write_all(writer)


def model(file_type: str) -> Path:
    """The model's file of a type such as F16 or Q4_K_M, which is made unless it is there."""
    path = MODELS / f"smollm2-{file_type.lower()}.gguf"
    if path.exists():
        return path
    with draft_of(path) as draft:
        if file_type.upper() == "F16":
            convert(draft)
            return path
        command = [str(LLAMA / "bin/llama-quantize"), str(model("F16")), str(draft), file_type]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode != 0:
            raise SystemExit(f"llama-quantize cannot make {file_type}:\n{result.stderr[-500:]}")
    return path


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file_types", nargs="+", metavar="TYPE", help="such as F16 or Q4_K_M")
    for each in parser.parse_args().file_types:
        print(model(each))
