"""Each operator against ONNX Runtime, and against the specification where the two differ."""

import numpy as np
import pytest
from support.models import checked_graph, model, operators, weights

from strop.frontend import load_graph
from strop.graph.evaluate import evaluate_graph

MATRIX, CUBE, IMAGE = "float[3,4] x", "float[2,3,4] x", "float[2,4,7,5] x"
NAMED = {
    "zero": 0,
    "one": 1,
    "low": -0.5,
    "high": 0.25,
    "row": weights(4),
    "positive": weights(4, low=0.1),
    "matrix": weights(4, 5),
    "filters": weights(6, 4, 3, 2),
    "grouped": weights(4, 2, 3, 3),
}


def case(inputs, nodes, opset=17, outputs="y", **constants):
    used = {name: value for name, value in NAMED.items() if name in nodes}
    proto = model(inputs, nodes, opset=opset, outputs=outputs, **used, **constants)
    return pytest.param(proto, id=f"{nodes[:70]}@{opset}")


def after(first, nodes, **options):
    return case(MATRIX, f"a = {first} {nodes}", **options)


UNARY = "Neg Abs Sqrt Exp Erf Tanh Sigmoid Relu Reciprocal Identity Dropout Elu Selu Softsign"
UNARY += " LeakyRelu HardSigmoid HardSwish Mish Gelu Softmax Flatten Transpose Clip Size Shape"
BINARY = "Add Sub Mul Div Equal Less LessOrEqual Greater GreaterOrEqual PRelu Sum Mean Max Min"
REDUCTIONS = ["Sum", "Mean", "Max", "Min", "L1", "L2", "SumSquare"]

ELEMENTWISE = [
    *(case(CUBE, f"y = {op}(x)", 20) for op in UNARY.split()),
    *(case(MATRIX, f"y = {op}(x, row)") for op in BINARY.split()),
    *(case("bool[3,4] x, bool[4] z", f"y = {op}(x, z)") for op in ("And", "Or", "Xor")),
    *(after("Abs(x)", "y = Pow(a, e)", e=e) for e in (0.0, 1.0, 3, -2.0, 0.5, -1.75, [[[2.0]]])),
    *(case(MATRIX, f"y = Cast<to={code}>(x)") for code in (1, 6, 7, 9)),
    after("Sqrt(x)", "n = IsNaN(a) k = Not(n) y = Where(k, a, row)"),
    after("Sqrt(x)", "y = Relu(a)"),
    case(MATRIX, "y = Clip<min=-0.5, max=0.25>(x)", 7),
    case(MATRIX, "y = Clip(x, , high)"),
    case(MATRIX, "y = Clip(x, high, low)"),
    case(MATRIX, 'y = Gelu<approximate="tanh">(x)', 20),
    case(MATRIX, "y = Swish<alpha=1.5>(x)", 24),
    case(MATRIX, "c = CastLike(h, x) y = Add(x, c)", h=np.ones(4, np.float16)),
    case(MATRIX, "y, unread = Dropout(x, high)"),
]
MOVEMENT = [
    case(CUBE, "y = Reshape(x, s)", s=[0, -1, 2]),
    case(CUBE, "y = Flatten<axis=-1>(x)"),
    case(CUBE, "a = Unsqueeze<axes=[4, 0]>(x) y = Squeeze<axes=[-1]>(a)", 11),
    case(CUBE, "a = Unsqueeze(x, s) y = Squeeze(a)", s=[-1, 1]),
    case("float[3,1] x", "y = Expand(x, s)", s=[2, 1, 4]),
    case(CUBE, "y = Tile(x, s)", s=[2, 1, 3]),
    case(MATRIX, "y = Concat<axis=-1>(x, x)"),
    case(MATRIX, "e = Slice(x, s, s) y = Concat<axis=0>(e, x)", s=[1]),
    case(CUBE, "y = Slice<starts=[1, -3], ends=[99, -1], axes=[0, 2]>(x)", 9),
    case(CUBE, "y = Slice(x, s, e, a, t)", s=[99, 0], e=[-(2**63), 3], a=[-1, 1], t=[-2, 2]),
    case(CUBE, "y = Slice(x, s, e, a, t)", s=[-99], e=[-99], a=[2], t=[-1]),
    case(CUBE, "y, z = Split<axis=2, split=[1, 3]>(x)", 11, "y, z"),
    case(CUBE, "y, z = Split<axis=1, num_outputs=2>(x)", 18, "y, z"),
    case(MATRIX, "y = Pad<pads=[1, 0, 0, 2], value=1.5>(x)", 7),
    case(MATRIX, "y = Pad(x, p, , a)", 18, p=[1, 2], a=[1]),
    case(MATRIX, "y = Pad(x, p, high)", p=[-1, 2, 1, -2]),
    *(
        case(MATRIX, f'y = Pad<mode="{mode}">(x, p)', 19, p=[2, 0, 1, 3])
        for mode in ("edge", "reflect", "wrap")
    ),
    case(IMAGE, 'y = DepthToSpace<blocksize=2, mode="CRD">(x)'),
    case("float[1,8,2,3] x", "y = DepthToSpace<blocksize=2>(x)"),
    case("float[1,2,4,6] x", "y = SpaceToDepth<blocksize=2>(x)"),
    case(CUBE, "y = Trilu<upper=0>(x, one)"),
    case(CUBE, "y = Gather<axis=-1>(x, i)", i=[[3, -4], [1, 1]]),
    case(f"{CUBE}, int32[5] i", "n = Neg(i) y = Gather<axis=1>(x, n)"),
    case(f"{CUBE}, int64[2,5,3] i", "n = Neg(i) y = GatherElements<axis=1>(x, n)"),
    case(f"{CUBE}, int64[5,2] i", "n = Neg(i) y = GatherND(x, n)"),
    case(f"{CUBE}, int64[2,5,1] i", "y = GatherND<batch_dims=1>(x, i)"),
]
LINEAR = [
    case(CUBE, "y = MatMul(x, matrix)"),
    case(CUBE, "y = MatMul(x, row)"),
    case("float[3] v, " + CUBE, "y = MatMul(v, x)"),
    case("float[4] x", "y = MatMul(x, row)"),
    case("float[4,3] x", "y = Gemm<transA=1, alpha=0.5, beta=2.0>(x, matrix, c)", c=weights(3, 1)),
    case("float[3,5] x", "y = Gemm<transB=1>(x, matrix)"),
    *(
        case(f"{CUBE}, float[2,5,4] z", f'y = Einsum<equation="{equation}">(x, z)')
        for equation in ("bqd,bkd->bqk", "...qd,...kd", "aqd,bkd->kq", "bqd, bkd -> db")
    ),
    case(CUBE, 'y = Einsum<equation="abc->ca">(x)'),
]
REDUCING = [
    *(case(CUBE, f"y = Reduce{op}<axes=[-1, 0], keepdims=0>(x)", 11) for op in REDUCTIONS),
    *(case(CUBE, f"y = Reduce{op}(x, a)", 18, a=[1]) for op in REDUCTIONS),
    case(CUBE, "y = ReduceMean(x)"),
    case(CUBE, "y = ReduceSum<noop_with_empty_axes=1>(x)"),
    case("bool[9,2] x", "y = ReduceMax(x, a)", 20, a=[1]),
    case(IMAGE, "y = GlobalAveragePool(x) z = GlobalMaxPool(x)", outputs="y, z"),
    case(CUBE, "y = Softmax(x)", 11),
    case(CUBE, "y = Softmax<axis=1>(x)", 13),
    case("int64[2,9] x", "y = CumSum(x, one)"),
    case(CUBE, "y = CumSum<exclusive=1, reverse=1>(x, one)"),
    case("float[1,3] x", "y = CumSum<exclusive=1>(x, zero)"),
    case(IMAGE, "y = BatchNormalization<epsilon=0.1>(x, row, positive, row, positive)"),
    case(IMAGE, "y = InstanceNormalization(x, row, positive)"),
    case(IMAGE, "y = GroupNormalization<num_groups=2>(x, row, positive)", 21),
    case(IMAGE, "y = LRN<size=3, alpha=0.5>(x)"),
    case(CUBE, "y = LayerNormalization<axis=1>(x, s, s)", s=weights(3, 4)),
    case(CUBE, "y = RMSNormalization(x, row)", 23),
]
PADDINGS = [
    "pads=[1, 0, 2, 1]",
    *(f'auto_pad="{x}"' for x in ("SAME_UPPER", "SAME_LOWER", "VALID")),
]
WINDOWS = [
    *(
        case(IMAGE, f"y = {op}<{padding}, strides=[2, 1]{rest}")
        for padding in PADDINGS
        for op, rest in (
            ("Conv", ">(x, filters)"),
            ("ConvTranspose", ", group=2>(x, grouped, row)"),
            ("MaxPool", ", kernel_shape=[3, 2]>(x)"),
            ("AveragePool", ", kernel_shape=[3, 2], count_include_pad=1>(x)"),
        )
    ),
    case(IMAGE, "y = Conv<group=2, dilations=[2, 1]>(x, grouped, row)"),
    case(CUBE, "y = Conv(x, w)", w=weights(2, 3, 2)),
    case(
        IMAGE, "y = ConvTranspose<strides=[2,2], pads=[1,1,1,1], output_padding=[1,1]>(x, grouped)"
    ),
    case(IMAGE, "y = ConvTranspose<strides=[2, 2], output_shape=[16, 8]>(x, grouped)"),
    case(
        IMAGE,
        "y = AveragePool<kernel_shape=[2,2], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(x)",
        19,
    ),
    case(IMAGE, "y = MaxPool<kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1>(x)"),
]
RESIZING = [
    *(
        case(
            IMAGE,
            f'y = Resize<{mode}, coordinate_transformation_mode="{mapping}">(x, , , s)',
            s=[2, 4, 10, 3],
        )
        for mode in (
            'mode="linear"',
            'mode="nearest"',
            'nearest_mode="floor"',
            'nearest_mode="ceil"',
        )
        for mapping in ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
    ),
    case(IMAGE, 'y = Resize<mode="linear">(x, , s)', s=[1.0, 1.0, 2.5, 2.5]),
    case("float[1,2,5,4] x", 'y = Resize<mode="cubic">(x, , s)', s=[1.0, 1.0, 0.6, 2.5]),
    case(IMAGE, "y = Resize<axes=[3]>(x, , s)", 18, s=[0.7]),
    case(IMAGE, 'y = Upsample<mode="linear">(x, s)', 9, s=[1.0, 1.0, 2.0, 3.0]),
    case(IMAGE, "y = Upsample<scales=[1.0, 1.0, 2.0, 2.0]>(x)", 7),
]
HEADS = "float[2,4,3,6] q, float[2,2,5,6] k, float[2,2,5,6] v"
TRANSFORMERS = [
    case(HEADS, "y = Attention<is_causal=1, scale=0.3>(q, k, v)", 23),
    case(HEADS, "y = Attention(q, k, v, m)", 23, m=np.tri(3, 5, 1, bool)),
    case(f"{CUBE}, float[3,3] m", "y = Attention<q_num_heads=2, kv_num_heads=2>(x, x, x, m)", 23),
    *(
        case(
            "float[2,4,3,6] x, int64[2,3] i",
            f"y = RotaryEmbedding<interleaved={woven}, rotary_embedding_dim=4>(x, c, s, i)",
            23,
            c=weights(5, 2),
            s=weights(5, 2, low=0),
        )
        for woven in (0, 1)
    ),
]


@pytest.mark.parametrize(
    "proto", ELEMENTWISE + MOVEMENT + LINEAR + REDUCING + WINDOWS + RESIZING + TRANSFORMERS
)
def test_agrees_with_onnxruntime(proto):
    checked_graph(proto)


@pytest.mark.parametrize(
    "proto",
    [
        case(
            CUBE, "s = Shape<start=-2>(x) p = ReduceProd<keepdims=0>(s) y = Range(one, p, n)", n=5
        ),
        case(CUBE, "y = Range(high, low, step)", step=-0.2),
        case(CUBE, "s = Shape(x) y = ConstantOfShape<value=int32[1] {7}>(s)"),
        case(CUBE, "s = Shape(x) y = Div(n, s) z = Mod(n, s)", outputs="y, z", n=-7),
        case(CUBE, "c = Cos(d) p = Pow(c, d) y = Cast<to=1>(p)", d=np.array([0.1, 0.7])),
        case(CUBE, "y = Constant<value_ints=[1, 2]>() z = Floor(row)", outputs="y, z"),
        case(CUBE, "s = Shape(x) e = Slice(s, i, i) y = Concat<axis=0>(e, s)", i=[1]),
        case(CUBE, "y = ScatterND(row, i, u)", i=[[-1], [0]], u=[5.0, 6.0]),
    ],
)
def test_shape_arithmetic_folds(proto):
    assert not checked_graph(proto).nodes


def test_if_with_a_constant_condition_keeps_one_branch():
    nodes = """n = Size(x) c = Less(n, limit)
        y = If<then_branch = a () => (float[3,4] t) { t = Neg(x) },
               else_branch = b () => (float[3,4] e) { e = Abs(x) }>(c)"""
    assert operators(checked_graph(model(MATRIX, nodes, limit=13))) == {"neg": 1}
    assert operators(checked_graph(model(MATRIX, nodes, limit=12))) == {"abs": 1}


def test_nearest_resize_by_whole_factors_is_a_view():
    proto = model(IMAGE, "y = Resize(x, , s)", s=[1.0, 1.0, 2.0, 3.0])
    assert set(operators(checked_graph(proto))) == {"reshape", "expand"}


def test_attention_zeroes_only_the_rows_that_are_masked_whole():
    proto = model(HEADS, "y = Attention(q, k, v, m)", opset=23, m=np.tri(3, 5, -1, bool))
    q, kv = weights(2, 4, 3, 6), weights(2, 2, 5, 6)
    q[:, :, 2] = np.nan
    y = evaluate_graph(load_graph(proto), {"q": q, "k": kv, "v": kv})["y"]
    assert (y[:, :, 0] == 0).all() and np.isnan(y[:, :, 2]).all()
    np.testing.assert_allclose(y[:, :, 1], kv[:, :, 0].repeat(2, 1), rtol=1e-6)


def test_gemm_takes_any_rank_from_opset_29():
    proto = model(CUBE, "y = Gemm(x, w, b)", opset=29, w=weights(4, 5), b=weights(5))
    y = evaluate_graph(load_graph(proto), {"x": weights(2, 3, 4)})["y"]
    np.testing.assert_allclose(y, weights(2, 3, 4) @ weights(4, 5) + weights(5), atol=1e-6)


def test_an_index_cannot_spill_into_the_next_row():
    graph = load_graph(model(f"{MATRIX}, int64[1,2] i", "y = GatherND(x, i)"))
    with pytest.raises(IndexError):
        evaluate_graph(graph, {"x": weights(3, 4), "i": np.array([[0, 4]])})
