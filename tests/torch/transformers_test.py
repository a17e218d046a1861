"""Whole models, each tiny and random."""

import copy
import pickle
import tempfile
import unittest
from pathlib import Path
from unittest import mock

import tiny_models
import torch
from batches import check_same_logits_in_any_batch
from tiny_models import DECODERS, MODELS, inputs, trained
from torch.testing import assert_close

import kiln.torch
from kiln import _kiln
from kiln.torch import _rotary


class TransformersTest(unittest.TestCase):
    def setUp(self):
        self.enterContext(torch.no_grad())
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def test_each_gives_stock_s_logits_and_state_and_runs_on_kiln(self):
        for name in MODELS:
            with self.subTest(name):
                model, given = trained(name), inputs(name)
                expected, state = model(**given).logits, copy.deepcopy(model.state_dict())
                report = kiln.torch.convert(model, example=given)
                logits = model(**given).logits
                assert_close(logits, expected, atol=2e-5, rtol=1e-5)
                self.assertGreater(report.share, 0.99, report)
                self.assertEqual(list(model.state_dict()), list(state))
                assert_close(model.state_dict(), state, atol=0, rtol=0)
                pickled = pickle.dumps(model)
                self.assertNotIn(b"kiln.torch._", pickled, "a private module is named")
                self.assertTrue(torch.equal(pickle.loads(pickled)(**given).logits, logits))
                with torch.enable_grad():
                    self.assertTrue(torch.equal(model(**given).logits, logits))

    def test_each_is_saved_and_loaded_with_its_bits(self):
        for name in MODELS:
            with self.subTest(name):
                model, given = trained(name), inputs(name)
                kiln.torch.convert(model, "q4_0", fast_math=True)
                with torch.device("meta"):
                    kiln.torch.save(model, self.folder / name)
                    loaded = kiln.torch.load(tiny_models.build(name), self.folder / name)
                self.assertTrue(torch.equal(loaded(**given).logits, model(**given).logits))
                assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)

    def test_another_configuration_is_refused_if_it_changes_the_result(self):
        path = self.folder / "model.kiln"
        for name, saved, other, difference in (
            ("mixtral", {}, {"sliding_window": 2}, "config.sliding_window is None in the file"),
            ("falcon", {}, {"alibi": True}, "config.alibi is False in the file, but True here"),
            ("gpt2", {"attn_implementation": "eager"}, {}, "attn_implementation is 'eager'"),
            ("llama", {}, {"use_cache": False, "pad_token_id": 5, "attention_dropout": 0.5}, None),
            ("llama", {"attn_implementation": "eager"}, {}, None),
        ):
            with self.subTest(name, **other):
                model, blank = trained(name, **saved), tiny_models.build(name, **other)
                kiln.torch.convert(model)
                kiln.torch.save(model, path)
                if difference:
                    self.assertRaisesRegex(ValueError, difference, kiln.torch.load, blank, path)
                else:
                    logits = kiln.torch.load(blank, path)(**inputs(name)).logits
                    self.assertTrue(torch.equal(logits, model(**inputs(name)).logits))

    def test_a_conv1d_stays_one_and_is_no_linear(self):
        layer = tiny_models.transformers.Conv1D(4, 6)
        kiln.torch.convert(layer)
        self.assertIsInstance(layer, tiny_models.transformers.Conv1D)
        self.assertIsInstance(layer, kiln.torch.Linear)
        self.assertNotIsInstance(layer, torch.nn.Linear)

    def test_the_vocabulary_can_grow(self):
        for name in ("gpt2", "qwen3", "bert", "bart"):
            with self.subTest(name):
                model, given = trained(name), inputs(name)
                expected = model(**given).logits
                kiln.torch.convert(model)
                model.resize_token_embeddings(100, mean_resizing=False)
                logits = model(**given).logits
                self.assertEqual(logits.shape[-1], 100)
                assert_close(logits[..., :96], expected, atol=2e-5, rtol=1e-5)

    def test_logits_have_the_same_bits_in_any_batch(self):
        ids = torch.randint(3, 96, (3, 13), generator=torch.Generator().manual_seed(0))
        for name in DECODERS:
            for weights, attention in (("f32", "eager"), ("f32", None), ("q4_0", None)):
                if (name, attention) == ("gpt2", "eager"):
                    continue  # That attention is left alone.
                with self.subTest(name, weights=weights, attention=attention):
                    model = trained(name, attn_implementation=attention)
                    kiln.torch.convert(model, weights)
                    check_same_logits_in_any_batch(model, ids)
        with self.assertRaises(AssertionError):
            check_same_logits_in_any_batch(trained("llama"), ids)

    def test_eager_attention_that_may_return_its_weights_is_left_alone(self):
        report = kiln.torch.convert(trained("gpt2", attn_implementation="eager"))
        self.assertIn("return its weights", report.left_alone["transformer.h.0.attn"])

    def test_rotary_embedding_is_taken_only_where_its_bits_are_the_same(self):
        # Cohere's pairs each element with its neighbour.
        for name, calls in (("llama", 4), ("cohere", 0)):
            model, given = trained(name), inputs(name)
            kiln.torch.convert(model)
            with mock.patch.object(_kiln, "torch_rotate", return_value=False):
                expected = model(**given).logits
            _rotary._rotates_halves.cache_clear()
            model(**given)
            with mock.patch.object(_kiln, "torch_rotate", wraps=_kiln.torch_rotate) as native:
                self.assertTrue(torch.equal(model(**given).logits, expected))
            self.assertEqual(native.call_count, calls)

    def test_generating_gives_stock_s_tokens_with_either_cache(self):
        options = {"do_sample": False, "min_new_tokens": 6, "max_new_tokens": 6}
        for name, cache in (("llama", "static"), ("mixtral", None), ("t5", None), ("bart", None)):
            with self.subTest(name):
                model, ids = trained(name, decoder_start_token_id=1), inputs(name)["input_ids"]
                expected = model.generate(ids, cache_implementation=cache, **options)
                kiln.torch.convert(model)
                tokens = model.generate(ids, cache_implementation=cache, **options)
                self.assertEqual(tokens.tolist(), expected.tolist())

    def test_experts_follow_casts_and_loads(self):
        for name in ("mixtral", "gpt_oss"):
            stock, given = trained(name, experts_implementation="eager"), inputs(name)
            model = tiny_models.build(name).eval()
            kiln.torch.convert(model)
            model.load_state_dict(stock.state_dict())
            assert_close(model(**given).logits, stock(**given).logits, atol=2e-5, rtol=0)
            assert_close(
                model.double()(**given).logits, stock.double()(**given).logits, atol=1e-5, rtol=0
            )
            self.assertEqual(model.bfloat16()(**given).logits.dtype, torch.bfloat16)
            with self.assertRaisesRegex(RuntimeError, "cannot be changed"):
                model.model.layers[0].mlp.experts.down_proj[0].zero_()

    def test_tying_weights_again_changes_nothing(self):
        for name in ("bert", "llama", "t5", "bart"):
            with self.subTest(name):
                model, given = trained(name), inputs(name)
                kiln.torch.convert(model, "q8_0")
                expected = model(**given).logits
                model.tie_weights()
                self.assertIs(
                    model.get_input_embeddings().packed, model.get_output_embeddings().packed
                )
                self.assertTrue(torch.equal(model(**given).logits, expected))

    def test_save_pretrained_writes_a_stock_checkpoint(self):
        model, given = trained("bert"), inputs("bert")
        expected = model(**given).logits
        kiln.torch.convert(model)
        model.save_pretrained(self.folder)
        stock = tiny_models.transformers.AutoModelForMaskedLM.from_pretrained(self.folder)
        assert_close(stock(**given).logits, expected)

    def test_attention_s_weights_and_hidden_states_are_still_given(self):
        given = inputs("llama") | {"output_attentions": True, "output_hidden_states": True}
        expected = trained("llama", attn_implementation="eager")(**given)
        for attention in ("eager", "sdpa"):
            model = trained("llama", attn_implementation=attention)
            kiln.torch.convert(model)
            self.assertEqual(model.config._attn_implementation, attention)
            model.set_attn_implementation("eager")
            result = model(**given)
            assert_close(result.attentions, expected.attentions)
            assert_close(result.hidden_states, expected.hidden_states)

    def test_whole_models_compile_and_export(self):
        for name in ("llama", "mixtral", "t5"):
            with self.subTest(name):
                model, given = trained(name), inputs(name) | {"use_cache": False}
                kiln.torch.convert(model, "q4_0")
                expected = model(**given).logits
                if name != "mixtral":
                    compiled = torch.compile(model, fullgraph=True, backend="eager")
                    self.assertTrue(torch.equal(compiled(**given).logits, expected))
                exported = torch.export.export(model, (), given)
                self.assertTrue(torch.equal(exported.module()(**given).logits, expected))
