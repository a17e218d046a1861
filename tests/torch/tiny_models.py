"""Tiny random models of each kind that transformers has, and inputs for them."""

import unittest

import torch

try:
    import transformers
except ImportError:
    raise unittest.SkipTest("SKIPPED: this Python has no transformers") from None

transformers.logging.set_verbosity_error()

_TEXT = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "pad_token_id": 0,
}
_DECODER = {**_TEXT, "num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.1}
_EXPERTS = {**_DECODER, "num_local_experts": 4, "num_experts_per_tok": 2}
_STACKS = {"d_model": 64} | {
    f"{stack}_{name}": value
    for stack in ("encoder", "decoder")
    for name, value in (("layers", 1), ("attention_heads", 4), ("ffn_dim", 96))
}
_TOKENS = {"vocab_size": 96, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}

# The class of each, and its configuration.
MODELS = {
    # 88 is no multiple of a vector's length, so PyTorch's activation would have leftovers.
    "llama": (
        "LlamaForCausalLM",
        {**_DECODER, "intermediate_size": 88, "tie_word_embeddings": True},
    ),
    "gpt2": ("GPT2LMHeadModel", {**_TOKENS, "n_embd": 64, "n_layer": 2, "n_head": 4}),
    "falcon": (
        "FalconForCausalLM",
        {
            **_TOKENS,
            "hidden_size": 64,
            "num_hidden_layers": 1,
            "num_attention_heads": 4,
            "bias": True,
        },
    ),
    "cohere": ("CohereForCausalLM", _DECODER | _TOKENS),
    "qwen3": ("Qwen3ForCausalLM", _DECODER),
    "gemma2": (
        "Gemma2ForCausalLM",
        {**_DECODER, "sliding_window": 4, "attn_logit_softcapping": 0.5},
    ),
    "mixtral": ("MixtralForCausalLM", {**_EXPERTS, "intermediate_size": 44}),
    "gpt_oss": ("GptOssForCausalLM", {**_EXPERTS, "sliding_window": 4}),
    "llama4": ("Llama4ForCausalLM", {**_EXPERTS, "intermediate_size_mlp": 96}),
    "bert": ("BertForMaskedLM", _TEXT),
    "t5": (
        "T5ForConditionalGeneration",
        {**_TOKENS, "d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 1},
    ),
    "bart": ("BartForConditionalGeneration", {**_STACKS, **_TOKENS, "scale_embedding": True}),
    "whisper": (
        "WhisperForConditionalGeneration",
        {**_STACKS, **_TOKENS, "num_mel_bins": 8, "max_source_positions": 10},
    ),
    "vit": ("ViTForImageClassification", {**_TEXT, "image_size": 16, "patch_size": 4}),
    "resnet": (
        "ResNetForImageClassification",
        {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]},
    ),
}
DECODERS = ("llama", "gpt2", "qwen3", "gemma2")


def build(name, **changes):
    kind = getattr(transformers, MODELS[name][0])
    return kind(kind.config_class(**MODELS[name][1] | changes))


def trained(name, **changes):
    """As if: no bias is zero, and no norm's weight one."""
    torch.manual_seed(0)
    model = build(name, **changes).eval()
    for key, tensor in model.state_dict().items():
        if tensor.is_floating_point() and (tensor.dim() == 1 or key.endswith("bias")):
            tensor += torch.rand_like(tensor) / 4
    return model


def inputs(name):
    """In the text models, the second sequence ends in padding."""
    random = torch.Generator().manual_seed(1)
    ids = torch.randint(3, 96, (2, 9), generator=random)
    if name in ("vit", "resnet"):
        return {"pixel_values": torch.randn(2, 3, 16, 16, generator=random)}
    if name == "whisper":
        return {"input_features": torch.randn(2, 8, 20, generator=random), "decoder_input_ids": ids}
    text = {"input_ids": ids, "attention_mask": (torch.arange(9) < torch.tensor([[9], [7]])).long()}
    return text | {"decoder_input_ids": ids[:, :5]} if name in ("t5", "bart") else text
