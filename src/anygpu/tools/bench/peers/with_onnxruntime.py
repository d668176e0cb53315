"""ONNX Runtime on the CPU. MobileNet's weights are constants of the model, so it folds and packs them ahead of time."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from anygpu.tools.bench.models.layers import EPSILON, Floats, Tree
from anygpu.tools.bench.models.mobilenet import CONVOLUTIONS
from anygpu.tools.bench.peers import channels_first
from anygpu.tools.bench.program import Program
from anygpu.tools.bench.timing import Runner


class _Model:
    """Builds an ONNX graph. Values are names, and any other operand becomes a constant."""

    def __init__(self) -> None:
        self.feeds: dict[str, Floats] = {}
        self._nodes: list[Any] = []
        self._constants: list[Any] = []

    def input(self, array: Floats) -> str:
        name = f"input{len(self.feeds)}"
        self.feeds[name] = array
        return name

    def __call__(self, operation: str, *operands: str | float | Floats, **attributes: object) -> str:
        name = f"value{len(self._nodes)}"
        self._nodes.append(helper.make_node(operation, list(map(self._value, operands)), [name], **attributes))
        return name

    def _value(self, operand: str | float | Floats) -> str:
        if isinstance(operand, str):
            return operand
        name = f"constant{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(np.asarray(operand, np.float32), name))
        return name

    def serialise(self, result: str) -> bytes:
        inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, x.shape) for name, x in self.feeds.items()]
        outputs = [helper.make_tensor_value_info(result, TensorProto.FLOAT, None)]
        graph = helper.make_graph(self._nodes, "bench", inputs, outputs, self._constants)
        model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])
        return bytes(model.SerializeToString())


def _mobilenet(op: _Model, weights: Tree, images: Floats) -> str:
    x = op.input(images)
    for layer, own in zip(CONVOLUTIONS, weights["layers"], strict=True):
        before, after = channels_first.same_padding(layer)
        pads = [before, before, after, after]
        x = op("Conv", x, own["filters"], group=layer.groups, strides=[layer.stride] * 2, pads=pads)
        x = op("BatchNormalization", x, own["scale"], own["offset"], own["mean"], own["variance"], epsilon=EPSILON)
        x = op("Clip", x, 0, 6)
    pooled = op("Flatten", op("GlobalAveragePool", x))
    return op("Gemm", pooled, weights["classifier"]["weight"], weights["classifier"]["bias"])


def _attention(op: _Model, q: Floats, k: Floats, v: Floats) -> str:
    scores = op("MatMul", op.input(q), op("Transpose", op.input(k), perm=[0, 2, 1]))
    return op("MatMul", op("Softmax", op("Mul", scores, q.shape[-1] ** -0.5)), op.input(v))


def _chain(op: _Model, *arrays: Floats) -> str:
    x, y = map(op.input, arrays)
    return op("Sub", op("Mul", op("Tanh", op("Add", op("Mul", x, 1.5), y)), x), op("Relu", y))


_PROGRAMS: dict[str, Callable[..., str]] = {
    "mobilenet": _mobilenet,
    "attention": _attention,
    "matmul": lambda op, a, b: op("MatMul", op.input(a), op.input(b)),
    "transposed_matmul": lambda op, a, b: op("Gemm", op.input(a), op.input(b), transA=1, transB=1),
    "chain": _chain,
    "chain_softmax": lambda op, x, y: op("Softmax", _chain(op, x, y)),
}


def load(program: Program) -> Runner | None:
    if program.peer_program not in _PROGRAMS:
        return None
    model = _Model()
    result = _PROGRAMS[program.peer_program](model, *channels_first.arguments(program))
    options = onnxruntime.SessionOptions()
    # Its threads still spin within a run, but not into the next runner's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model.serialise(result), options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, model.feeds)[0]
