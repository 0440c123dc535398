"""Write a LeNet with seeded random weights, and a sample input, as lenet.onnx and lenet.npz.

make_lenet.py FOLDER
"""

import math
import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

IMAGES = (4, 3, 32, 32)
POOL = ("MaxPool", None, {"kernel_shape": [2, 2], "strides": [2, 2]})
RELU = ("Relu", None, {})
LAYERS = [  # an operator, the shape of its weights, and its attributes
    *[("Conv", (6, 3, 5, 5), {}), RELU, POOL],
    *[("Conv", (16, 6, 5, 5), {}), RELU, POOL],
    ("Flatten", None, {}),
    *[("Gemm", (120, 400), {"transB": 1}), RELU],
    *[("Gemm", (84, 120), {"transB": 1}), RELU],
    ("Gemm", (10, 84), {"transB": 1}),
]


def lenet(rng: np.random.Generator) -> onnx.ModelProto:
    nodes, weights, previous = [], [], "images"
    for number, (operator, shape, attributes) in enumerate(LAYERS, 1):
        name = f"{operator.lower()}{number}"
        inputs = [previous]
        for part, size in (("weight", shape), ("bias", shape[:1])) if shape else ():
            values = rng.normal(0, math.prod(shape[1:]) ** -0.5, size).astype(np.float32)
            inputs.append(f"{name}.{part}")
            weights.append(numpy_helper.from_array(values, inputs[-1]))
        previous = "scores" if number == len(LAYERS) else name
        nodes.append(helper.make_node(operator, inputs, [previous], name, **attributes))
    images = helper.make_tensor_value_info("images", onnx.TensorProto.FLOAT, IMAGES)
    scores = helper.make_tensor_value_info("scores", onnx.TensorProto.FLOAT, (IMAGES[0], 10))
    graph = helper.make_graph(nodes, "lenet", [images], [scores], weights)
    return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)])


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    onnx.save(lenet(rng), folder / "lenet.onnx")
    np.savez(folder / "lenet.npz", images=rng.standard_normal(IMAGES, np.float32))
