"""Converted models give stock PyTorch's answers, and every layer of them runs on Kiln."""

import collections
import contextlib
import unittest
from collections.abc import Iterator
from typing import Any

import real_models
import torch
from torch.testing import assert_close
from transformers.pytorch_utils import Conv1D

import kiln.torch

STOCK_LAYERS = torch.nn.Linear | torch.nn.Conv2d | Conv1D
STOCK_OPERATORS = {"aten::linear", "aten::addmm", "aten::mm", "aten::convolution"}


def stock_calls(profile: Any) -> int:
    return sum(event.name in STOCK_OPERATORS for event in profile.events())


class ModelsTest(unittest.TestCase):
    def setUp(self) -> None:
        self.enterContext(torch.inference_mode())

    @contextlib.contextmanager
    def on_kiln(self, model: Any, passes: int) -> Iterator[None]:
        """Converts the model, and expects each layer to be called this often, none in PyTorch."""
        layers = {name: m for name, m in model.named_modules() if isinstance(m, STOCK_LAYERS)}
        self.assertEqual(set(kiln.torch.convert(model).converted), set(layers))
        calls: collections.Counter[Any] = collections.Counter()
        for layer in layers.values():
            layer.register_forward_hook(lambda module, x, y: calls.update([module]))
        with torch.profiler.profile(
            activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True
        ) as profile:
            yield
            torch.ones(1, 1).mm(torch.ones(1, 1))  # Shows that the profiler would see one.
        self.assertEqual(stock_calls(profile), 1)
        self.assertEqual(calls, dict.fromkeys(layers.values(), passes))
        print(f"{len(layers)} layers, {calls.total()} calls, all on Kiln", end=" ", flush=True)

    def check_greedy_tokens(self, name: str) -> None:
        model, prompt = real_models.load(name), real_models.tokens(name, 1, 80)
        options = {"do_sample": False, "min_new_tokens": 24, "max_new_tokens": 24}
        expected = model.generate(prompt, **options)
        with self.on_kiln(model, passes=24):
            self.assertEqual(model.generate(prompt, **options).tolist(), expected.tolist())
        self.assertIsInstance(model.lm_head, kiln.torch.Linear)

    def test_gpt2(self) -> None:
        self.check_greedy_tokens(real_models.GPT2)

    def test_smollm(self) -> None:
        self.check_greedy_tokens(real_models.SMOLLM)

    def test_gpt2_in_q4_k_is_within_15_percent_of_its_perplexity(self) -> None:
        model, rows = (
            real_models.load(real_models.GPT2),
            real_models.tokens(real_models.GPT2, 4, 512),
        )
        stock = real_models.perplexity(model, rows)
        types = kiln.torch.convert(model, "q4_k").converted
        self.assertEqual(types.pop("lm_head"), "q8_0")
        self.assertEqual(set(types.values()), {"q4_k"})
        head = model.lm_head.packed
        quantised = real_models.perplexity(model, rows)
        print(f"perplexity {quantised:.2f}, against {stock:.2f}", end=" ", flush=True)
        self.assertLessEqual(quantised, 1.15 * stock)
        self.assertIs(model.lm_head.packed, head, "running the model had its head packed again")

    def test_a_write_to_a_loaded_model_s_table_reaches_its_head(self) -> None:
        model = real_models.load(real_models.GPT2)
        kiln.torch.convert(model, "q8_0")
        model.get_input_embeddings().weight.data[5] = 0
        self.assertEqual(model(torch.tensor([[1]])).logits[0, 0, 5], 0)

    def test_an_untied_head_gets_eight_bits(self) -> None:
        model = real_models.load(real_models.FLAN_T5)
        self.assertIsNot(model.lm_head.weight, model.shared.weight)
        types = kiln.torch.convert(model, "q4_0").converted
        self.assertEqual(types.pop("lm_head"), "q8_0")
        self.assertEqual(set(types.values()), {"q4_0"})

    def test_minilm(self) -> None:
        model, ids = (
            real_models.load(real_models.MINILM),
            real_models.tokens(real_models.MINILM, 8, 48),
        )
        expected = model(ids).last_hidden_state.mean(1)
        with self.on_kiln(model, passes=1):
            assert_close(model(ids).last_hidden_state.mean(1), expected, atol=1e-5, rtol=0)

    def test_resnet(self) -> None:
        model, images = real_models.load(real_models.RESNET), real_models.images(8)
        expected = model(images)
        with self.on_kiln(model, passes=1):
            logits = model(images)
        self.assertEqual(logits.topk(5).indices.tolist(), expected.topk(5).indices.tolist())
        assert_close(logits, expected, atol=1e-3, rtol=0)
