"""Write a chain of convolutions, and a sample input beside it.

    make_chain.py OUT.onnx LAYERS repeated|distinct

Distinct layers each have their own pair of widths, so that no two can share a kernel.
"""

import itertools
import random
import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

_WIDTH, _SIDE = 64, 28


def distinct_widths(layers: int) -> list[int]:
    """Drawn from one range whatever the length, so that layers are alike in size on average."""
    rng = random.Random(0)
    widths = [_WIDTH]
    unused = set(itertools.product(range(_WIDTH // 2, _WIDTH * 3 // 2), repeat=2))
    while len(widths) <= layers:
        pair = rng.choice(sorted(pair for pair in unused if pair[0] == widths[-1]))
        unused.remove(pair)
        widths.append(pair[1])
    return widths


def write_chain(path: Path, widths: list[int]) -> None:
    rng = np.random.default_rng(0)
    nodes, weights = [], []
    for i, (inputs, outputs) in enumerate(itertools.pairwise(widths)):
        values = rng.normal(0, (2 / (9 * inputs)) ** 0.5, (outputs, inputs, 3, 3))
        weights.append(numpy_helper.from_array(values.astype(np.float32), f"w{i}"))
        nodes.append(helper.make_node("Conv", [f"x{i}", f"w{i}"], [f"y{i}"], pads=[1, 1, 1, 1]))
        nodes.append(helper.make_node("Relu", [f"y{i}"], [f"x{i + 1}"]))
    first, last = (
        helper.make_tensor_value_info(f"x{i}", onnx.TensorProto.FLOAT, (1, widths[i], _SIDE, _SIDE))
        for i in (0, len(widths) - 1)
    )
    graph = helper.make_graph(nodes, "chain", [first], [last], weights)
    onnx.save(
        helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)]), path
    )
    sample = rng.standard_normal((1, widths[0], _SIDE, _SIDE), np.float32)
    np.savez(path.with_suffix(".npz"), x0=sample)


if __name__ == "__main__":
    count = int(sys.argv[2])
    chosen = distinct_widths(count) if sys.argv[3] == "distinct" else [_WIDTH] * (count + 1)
    write_chain(Path(sys.argv[1]), chosen)
