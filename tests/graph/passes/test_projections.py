from support.models import checked_graph, model, operators, weights

CONSTANTS = {
    "w": weights(4, 4),
    "u": weights(4, 3),
    "t": weights(4, 1),
    "b": weights(4),
    "c": [2.0],
}


def graph(nodes, outputs):
    return checked_graph(model("float[2,5,4] x", nodes, outputs=outputs, **CONSTANTS))


def test_products_merge_with_or_without_biases():
    nodes = (
        "m = MatMul(x, w) q = Add(b, m) r = Relu(q) k = MatMul(x, u) n = MatMul(x, t) v = Add(n, c)"
    )
    merged = graph(nodes, "r, k, v")
    assert operators(merged) == {"matmul": 1, "add": 1, "slice": 3, "relu": 1}
    assert merged.nodes[0].layers == ("m", "k", "n")


def test_a_product_with_another_reader_keeps_its_own_bias():
    merged = graph("m = MatMul(x, w) q = Add(m, b) k = MatMul(x, u)", "m, q, k")
    assert [node.op for node in merged.nodes] == ["matmul", "slice", "slice", "add"]


def test_layers_that_share_weights_share_the_merged_ones():
    nodes = "a = MatMul(x, w) k = MatMul(x, u) q = MatMul(a, w) v = MatMul(a, u)"
    first, second = (node for node in graph(nodes, "k, q, v").nodes if node.op == "matmul")
    assert first.inputs[1] is second.inputs[1]
