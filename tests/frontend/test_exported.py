"""What PyTorch's two exporters write. `exported/make.py` makes the files."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from support.models import assert_close, checked_graph, operators, reference_outputs, weights

import strop

ENCODER = {"attention": 1, "layer_norm": 3, "gelu": 1, "softmax": 0, "reduce": 0}
EXPECTED = {
    "bert": {**ENCODER, "matmul": 4},
    "bert_eager": {**ENCODER, "matmul": 4},
    "roberta": {**ENCODER, "matmul": 4},
    "vit": ENCODER,
    "llama": {"attention": 1, "rms_norm": 3, "silu": 1, "matmul": 4},
    "gated_block": {"attention": 1, "rms_norm": 2, "silu": 1, "matmul": 3},
    "plain_attention": {"attention": 1, "gelu_tanh": 1},
    "padded_encoder": {**ENCODER, "layer_norm": 2},
    "convnext": {"layer_norm": 5, "gelu": 2},
    "mixed_cnn": {"conv": 6},
    "unet": {"conv_transpose": 1, "layer_norm": 2},
}


def sample(info):
    shape = [dim.dim_value or 2 for dim in info.type.tensor_type.shape.dim]
    if info.name == "mask":
        return (np.arange(7) < np.array([[7], [4]])).astype(np.int64)
    if info.type.tensor_type.elem_type == onnx.TensorProto.INT64:
        return np.random.default_rng(0).integers(0, 20, shape)
    return weights(*shape)


@pytest.mark.parametrize("exporter", ["script", "dynamo"])
@pytest.mark.parametrize("name", EXPECTED)
def test_gives_the_same_answers_from_the_expected_primitives(name, exporter):
    proto = onnx.load(Path(__file__).parent / "exported" / f"{name}.{exporter}.onnx")
    counts = operators(checked_graph(proto, **{x.name: sample(x) for x in proto.graph.input}))
    assert {op: counts[op] for op in EXPECTED[name]} == EXPECTED[name]


@pytest.mark.parametrize("name", EXPECTED)
def test_gives_the_same_answers_when_compiled(name):
    proto = onnx.load(Path(__file__).parent / "exported" / f"{name}.dynamo.onnx")
    inputs = {x.name: sample(x) for x in proto.graph.input}
    with strop.compile(proto, inputs=inputs) as model:
        assert_close(model.run(inputs), reference_outputs(proto, inputs))
