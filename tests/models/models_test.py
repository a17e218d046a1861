"""Converted models give stock PyTorch's answers, and nearly all of their work runs on Kiln."""

import copy
import tempfile
import unittest
from pathlib import Path

import real_models
import torch
from batches import check_same_logits_in_any_batch
from real_models import answer
from torch.testing import assert_close

import kiln.torch

STOCK_OPERATORS = {"aten::linear", "aten::addmm", "aten::mm", "aten::bmm", "aten::convolution"}


def error(result: torch.Tensor, expected: torch.Tensor) -> float:
    """As a share of the largest value."""
    return float((result - expected).abs().max() / expected.abs().max())


class ModelsTest(unittest.TestCase):
    def setUp(self) -> None:
        self.enterContext(torch.inference_mode())

    def test_each_gives_stock_s_answer_on_kiln_and_is_saved_and_loaded(self) -> None:
        path = Path(self.enterContext(tempfile.TemporaryDirectory())) / "model.kiln"
        for name in real_models.MODELS:
            with self.subTest(name):
                model, (_, arguments) = real_models.load(name), real_models.example(name)
                expected, keys = answer(model, arguments), list(model.state_dict())
                share = kiln.torch.convert(model, example=arguments).share
                result = answer(model, arguments)
                print(
                    f"\n  {name}: {share:.1%} on Kiln, error {error(result, expected):.0e}", end=" "
                )
                self.assertLess(error(result, expected), 1e-4)
                self.assertGreaterEqual(share, 0.95)
                self.assertEqual(list(model.state_dict()), keys)
                kiln.torch.save(model, path)
                loaded = kiln.torch.load(real_models.blank(name, model), path)
                self.assertTrue(torch.equal(answer(loaded, arguments), result))

    def test_generating_gives_stock_s_tokens_without_pytorch_s_products(self) -> None:
        options = {"do_sample": False, "min_new_tokens": 24, "max_new_tokens": 24}
        for name in (*real_models.LANGUAGE_MODELS, real_models.FLAN_T5):
            with self.subTest(name):
                model, prompt = real_models.load(name), real_models.tokens(name, 1, 80)
                expected = model.generate(prompt, **options)
                kiln.torch.convert(model)
                self.assertEqual(model.generate(prompt, **options).tolist(), expected.tolist())
                with torch.profiler.profile(acc_events=True) as profile:
                    model.generate(prompt, do_sample=False, max_new_tokens=2)
                    torch.ones(1, 1).mm(torch.ones(1, 1))  # Shows that the profiler would see one.
                names = [event.name for event in profile.events()]
                self.assertEqual([n for n in names if n in STOCK_OPERATORS], ["aten::mm"])

    def test_logits_have_the_same_bits_in_any_batch(self) -> None:
        for name in real_models.LANGUAGE_MODELS:
            for weights in ("f32", "q4_0"):
                with self.subTest(name, weights=weights):
                    model = real_models.load(name)
                    kiln.torch.convert(model, weights)
                    check_same_logits_in_any_batch(model, real_models.tokens(name, 3, 37))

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

    def test_a_masked_lm_can_be_tied_again(self) -> None:
        model = real_models.load(real_models.BERT)
        kiln.torch.convert(model, "q8_0")
        model.tie_weights()
        self.assertIs(model.get_input_embeddings().packed, model.get_output_embeddings().packed)

    def test_resnets_keep_their_classes_with_fast_math_too(self) -> None:
        images = real_models.images(4)
        for name, key in ((real_models.RESNET, "x"), (real_models.RESNET_50, "pixel_values")):
            stock = real_models.load(name)
            exact = answer(copy.deepcopy(stock).double(), {key: images.double()})
            for fast_math in (False, True):
                with self.subTest(name, fast_math=fast_math):
                    model = copy.deepcopy(stock)
                    report = kiln.torch.convert(model, fast_math=fast_math)
                    self.assertEqual(
                        len(report.fused), len(report.converted) - 1 if fast_math else 0
                    )
                    logits = answer(model, {key: images})
                    print(f"error {(logits - exact).abs().max():.0e}", end=" ", flush=True)
                    self.assertEqual(
                        logits.topk(5).indices.tolist(), exact.topk(5).indices.tolist()
                    )
                    assert_close(logits.double(), exact, atol=1e-4, rtol=0)
