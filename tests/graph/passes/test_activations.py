import pytest
from support.models import checked_graph, model, operators

CONSTANTS = {"one": 1.0, "two": 2.0, "three": 3.0, "half": 0.5, "root": 2**0.5, "over": 0.5**0.5}
CONSTANTS |= {"outer": 0.7978845608, "inner": 0.044715, "rough": 1.4142}
CURVES = [
    ("a = Div(x, root) f = Erf(a)", "gelu"),
    ("a = Mul(over, x) f = Erf(a)", "gelu"),
    (
        "a = Pow(x, three) b = Mul(a, inner) c = Add(x, b) d = Mul(outer, c) f = Tanh(d)",
        "gelu_tanh",
    ),
    (
        "a = Mul(x, inner) b = Mul(a, x) c = Add(b, one) d = Mul(x, outer) "
        "e = Mul(c, d) f = Tanh(e)",
        "gelu_tanh",
    ),
]
PRODUCTS = [
    "g = Add(f, one) p = Mul(x, g) y = Mul(p, half)",
    "g = Add(one, f) p = Mul(half, x) y = Mul(p, g)",
    "g = Add(f, one) p = Div(g, two) y = Mul(x, p)",
]


def counts(nodes):
    return operators(checked_graph(model("float[9] x, float[9] z", nodes, **CONSTANTS)))


@pytest.mark.parametrize("product", PRODUCTS)
@pytest.mark.parametrize(("curve", "op"), CURVES)
def test_gelu_in_any_order(curve, op, product):
    assert counts(f"{curve} {product}") == {op: 1}


@pytest.mark.parametrize(
    "nodes",
    [
        f"a = Div(x, rough) f = Erf(a) {PRODUCTS[0]}",
        f"a = Div(z, root) f = Erf(a) {PRODUCTS[0]}",
        "a = Div(x, root) f = Erf(a) g = Add(f, two) p = Mul(x, g) y = Mul(p, half)",
        "a = Div(x, root) f = Erf(a) g = Add(f, one) p = Mul(x, g) y = Mul(p, two)",
    ],
)
def test_near_misses_are_not_gelu(nodes):
    assert counts(nodes)["erf"] == 1


def test_silu_needs_the_same_value_twice():
    assert counts("s = Sigmoid(x) y = Mul(s, x)") == {"silu": 1}
    assert counts("s = Sigmoid(x) y = Mul(s, z)") == {"sigmoid": 1, "mul": 1}
