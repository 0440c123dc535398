import pytest
from support.models import checked_graph, model, operators, weights

CUBE = "float[2,3,4] x"


@pytest.mark.parametrize(
    ("nodes", "constants", "expected"),
    [
        ("a = Flatten(x) y = Reshape(a, s)", {"s": [4, 6]}, {"reshape": 1}),
        ("a = Flatten(x) y = Reshape(a, s)", {"s": [2, 3, 4]}, {}),
        ("a = Transpose(x) y = Transpose(a)", {}, {}),
        ("a = Transpose(x) y = Transpose<perm=[1,0,2]>(a)", {}, {"transpose": 1}),
        ("a = Unsqueeze(x, s) y = Transpose<perm=[1,0,2,3]>(a)", {"s": [0]}, {"reshape": 1}),
        ("a = Flatten(x) b = Transpose(a) y = Reshape(b, s)", {"s": [3, 4, 2]}, {"transpose": 1}),
        (
            "a = Flatten(x) b = Transpose(a) y = Reshape(b, s)",
            {"s": [4, 3, 2]},
            {"reshape": 2, "transpose": 1},
        ),
        (
            "a = Slice(x, s, e, i, t) y = Slice(a, s, e, i, t)",
            {"s": [-1], "e": [-9], "i": [2], "t": [-2]},
            {"slice": 1},
        ),
        ("a = Cast<to=1>(x) b = Concat<axis=0>(a) y = Mul(b, c)", {"c": 1.0}, {}),
        ("y = Gather<axis=2>(x, i)", {"i": -1}, {"slice": 1, "reshape": 1}),
        ("y = Gather<axis=2>(x, i)", {"i": [1, 3]}, {"slice": 1}),
        ("y = Gather<axis=2>(x, i)", {"i": [0, 1, 3]}, {"gather": 1}),
        ("y = Gather<axis=2>(x, i)", {"i": [1, 1]}, {"gather": 1}),
        (
            "a = ReduceMax(x) b = Expand(a, s) y = Add(x, b)",
            {"s": [2, 3, 4]},
            {"reduce": 1, "add": 1},
        ),
        ("a = Less(x, c) b = Not(a) y = Where(b, x, c)", {"c": 0.0}, {"less": 1, "where": 1}),
    ],
)
def test_simplifies(nodes, constants, expected):
    assert operators(checked_graph(model(CUBE, nodes, **constants))) == expected


def test_an_expanded_constant_is_stored_once():
    proto = model(CUBE, "e = Expand(c, s) y = Add(x, e)", c=weights(4), s=[2, 3, 4])
    assert checked_graph(proto).nodes[0].inputs[1].data.size == 4
