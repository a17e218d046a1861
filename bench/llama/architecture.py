"""The shape of a model of llama.cpp's "llama" architecture, and how a GGUF file states it."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import gguf


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    feed_forward: int
    heads: int
    kv_heads: int
    vocabulary: int
    tied: bool = True
    experts: int = 0
    experts_used: int = 0
    context: int = 8192
    rope_base: float = 500_000
    norm_epsilon: float = 1e-5

    def tensors(self) -> dict[str, tuple[int, ...]]:
        """Each weight's name, and its shape in NumPy's order."""
        width, hidden = self.width, self.feed_forward
        kv_width = width // self.heads * self.kv_heads
        stack, suffix = ((self.experts,), "_exps") if self.experts else ((), "")
        layer: dict[str, tuple[int, ...]] = {
            "attn_norm": (width,),
            "attn_q": (width, width),
            "attn_k": (kv_width, width),
            "attn_v": (kv_width, width),
            "attn_output": (width, width),
            "ffn_norm": (width,),
            f"ffn_gate{suffix}": (*stack, hidden, width),
            f"ffn_up{suffix}": (*stack, hidden, width),
            f"ffn_down{suffix}": (*stack, width, hidden),
        }
        if self.experts:
            layer["ffn_gate_inp"] = (self.experts, width)
        shapes = {"token_embd": (self.vocabulary, width), "output_norm": (width,)}
        if not self.tied:
            shapes["output"] = shapes["token_embd"]
        for index in range(self.layers):
            shapes |= {f"blk.{index}.{name}": shape for name, shape in layer.items()}
        return {f"{name}.weight": shape for name, shape in shapes.items()}

    def describe(self, writer: gguf.GGUFWriter) -> None:
        writer.add_block_count(self.layers)
        writer.add_context_length(self.context)
        writer.add_embedding_length(self.width)
        writer.add_feed_forward_length(self.feed_forward)
        writer.add_head_count(self.heads)
        writer.add_head_count_kv(self.kv_heads)
        writer.add_rope_dimension_count(self.width // self.heads)
        writer.add_rope_freq_base(self.rope_base)
        writer.add_layer_norm_rms_eps(self.norm_epsilon)
        writer.add_vocab_size(self.vocabulary)
        if self.experts:
            writer.add_expert_count(self.experts)
            writer.add_expert_used_count(self.experts_used)


@contextlib.contextmanager
def draft_of(path: Path) -> Iterator[Path]:
    """A path to write to, which becomes `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(path.name + ".new")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_all(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
