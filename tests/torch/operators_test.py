"""Converted layers under torch.compile and torch.export."""

import io
import unittest

import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import kiln.torch
from kiln import _kiln


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(20, 32), nn.Linear(32, 20)
        self.head.weight = self.table.weight
        self.conv = nn.Sequential(
            nn.Conv1d(32, 32, 3, padding=1, padding_mode="reflect"), nn.GELU()
        )
        self.depthwise = nn.Conv2d(32, 32, 1, groups=32)
        self.longer = nn.ConvTranspose1d(32, 32, 3, stride=2, output_padding=1, groups=2)
        self.attention = nn.MultiheadAttention(32, 4, batch_first=True)
        self.norm = nn.RMSNorm(32, eps=1e-6)

    def forward(self, ids):
        x = self.table(ids)
        y = self.depthwise(self.longer(self.conv(x.mT))[..., None])[..., 0].mT
        return self.head(self.norm(self.attention(x, y, y, need_weights=False)[0]))


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.arguments = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "kiln":
            self.arguments[func] = args
        return func(*args, **(kwargs or {}))


class OperatorsTest(unittest.TestCase):
    def setUp(self):
        torch.manual_seed(0)
        torch.compiler.reset()
        self.enterContext(torch.no_grad())
        self.model, self.ids = Mixed().eval(), torch.randint(20, (2, 6))
        kiln.torch.convert(self.model, "q4_0")

    def assert_same(self, other, ids):
        self.assertTrue(torch.equal(other(ids), self.model(ids)))

    def test_every_operator_passes_opcheck(self):
        with Calls() as calls:
            self.model(self.ids)
        ops, head, x = torch.ops.kiln, self.model.head, torch.randn(3, 32)
        stack = kiln.pack(torch.randn(32, 32), "q8_0")
        stored = (torch.from_numpy(_kiln.panels_of(stack)), _kiln.format_of(stack))
        arguments = calls.arguments | {
            ops.experts.default: (x, *stored, 2, torch.randint(2, (3, 2))),
            ops.layer.default: (head._key, x, None, None, None, None, [3, 20], [20, 1], x.dtype),
            ops.layer_weight.default: (head._key, [20, 32], x.dtype),
        }
        registered = {n for n in torch._C._dispatch_get_all_op_names() if n.startswith("kiln::")}
        self.assertEqual({op.name() for op in arguments}, registered - {"kiln::no_gradient"})
        for op, given in arguments.items():
            with self.subTest(op):
                torch.library.opcheck(op, [a.detach() if torch.is_tensor(a) else a for a in given])

    def test_compiled_code_is_one_graph_and_follows_changes(self):
        compiled = torch.compile(self.model, fullgraph=True, backend="aot_eager", dynamic=True)
        self.assert_same(compiled, self.ids)
        before = self.model(self.ids)
        self.model.load_state_dict(Mixed().state_dict())
        self.model.table.weight.data[3] = 1
        self.assert_same(compiled, torch.randint(20, (3, 9)))
        self.assertFalse(torch.equal(compiled(self.ids), before))

    def test_compiled_code_runs_with_gradients_on_and_fails_only_going_backward(self):
        compiled = torch.compile(self.model.head, fullgraph=True, backend="aot_eager")
        with torch.enable_grad():
            y = compiled(torch.randn(3, 32, requires_grad=True))
            with self.assertRaisesRegex(RuntimeError, "no backward pass"):
                y.sum().backward()

    def test_an_exported_program_stands_alone(self):
        shapes = [{0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO}]
        for strict in (False, True):
            with self.subTest(strict=strict):
                program = torch.export.export(
                    self.model, (self.ids,), dynamic_shapes=shapes, strict=strict
                )
                self.assertNotIn("kiln.layer", str(program.graph))
                torch.export.save(program, file := io.BytesIO())
                file.seek(0)
                self.assert_same(torch.export.load(file).module(), torch.randint(20, (3, 9)))

    def test_a_trace_holds_the_operators(self):
        self.assert_same(make_fx(self.model)(self.ids), self.ids.flip(1))
