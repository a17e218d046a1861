"""What release 0.1.0 pickled still opens, whole. The files must never be written again."""

import pickle
import unittest
from pathlib import Path

import torch
from numpy.testing import assert_array_equal

import kiln

FILES = Path(__file__).parents[1] / "release" / "files"


class ReleaseTest(unittest.TestCase):
    def test_a_converted_model_keeps_its_weights_and_its_bits(self) -> None:
        stored = torch.load(FILES / "converted-model.pt", weights_only=False)
        with torch.no_grad():
            self.assertTrue(torch.equal(stored["model"](stored["input"]), stored["output"]))
        torch.testing.assert_close(stored["model"].state_dict(), stored["state"], rtol=0, atol=0)

    def test_packed_weights_of_every_type_keep_their_values(self) -> None:
        pickled = pickle.loads((FILES / "packed-weights.pickle").read_bytes())
        mapped = kiln.load(FILES / "weights-1.kiln")
        self.assertEqual(list(pickled), list(mapped))
        self.assertEqual(len(pickled), 27)
        for name, weights in pickled.items():
            with self.subTest(name):
                self.assertEqual(weights.type, mapped[name].type)
                assert_array_equal(weights.unpack(), mapped[name].unpack(), strict=True)
