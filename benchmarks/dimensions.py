"""Print the sizes that sample inputs give to a model's named dimensions, as JSON.

    dimensions.py MODEL.onnx INPUTS.npz

It is a process of its own so that parsing the model counts towards no engine's memory.
"""

import json
import sys

import numpy as np
import onnx

if __name__ == "__main__":
    model = onnx.load(sys.argv[1], load_external_data=False)
    inputs = np.load(sys.argv[2])
    sizes = {
        dimension.dim_param: size
        for tensor in model.graph.input
        if tensor.name in inputs
        for dimension, size in zip(
            tensor.type.tensor_type.shape.dim, inputs[tensor.name].shape, strict=False
        )
        if dimension.dim_param
    }
    print(json.dumps(sizes))
