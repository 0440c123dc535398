import pytest
from support.models import checked_graph, model, operators, weights

IMAGE = "float[2,4,6,6] x"
CONSTANTS = {"w": weights(4, 2, 3, 3), "b": weights(4), "v": weights(4, low=0.1)}


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize("operands", ["x, w", "x, w, b"])
def test_batch_norm_and_channel_arithmetic_fold(op, operands):
    nodes = f"""[conv] c = {op}<group=2>({operands}) [norm] n = BatchNormalization(c, b, v, b, v)
        m = Mul(k, n) s = Sub(m, k) y = Div(s, two)"""
    (node,) = checked_graph(model(IMAGE, nodes, **CONSTANTS, k=weights(4, 1, 1), two=2.0)).nodes
    assert node.layers == ("conv", "norm", "m", "s", "y")


@pytest.mark.parametrize(
    ("nodes", "k", "outputs"),
    [
        ("y = Mul(c, k)", weights(4), "y"),  # along the width, which is also 4
        ("y = Sub(k, c)", weights(4, 1, 1), "y"),
        ("y = Div(c, k)", 0.0, "y"),
        ("y = Mul(c, k)", weights(4, 1, 1), "y, c"),
    ],
)
def test_other_arithmetic_stays(nodes, k, outputs):
    proto = model(IMAGE, f"c = Conv<group=2>(x, w) {nodes}", outputs=outputs, **CONSTANTS, k=k)
    graph = checked_graph(proto)
    assert len(graph.nodes) == 2 and operators(graph)["conv"] == 1


@pytest.mark.parametrize(
    ("pads", "fill", "left"),
    [
        ([0, 0, 1, 0, 0, 0, 2, 1], 0.0, 0),
        ([0, 0, 1, 0, 0, 0, 2, 1], 1.0, 1),
        ([1] + [0] * 7, 0.0, 1),
    ],
)
def test_only_zero_spatial_padding_folds(pads, fill, left):
    nodes = "a = Pad(x, p, f) y = Conv<group=2, pads=[1, 0, 0, 1]>(a, w)"
    assert operators(checked_graph(model(IMAGE, nodes, **CONSTANTS, p=pads, f=fill)))["pad"] == left
