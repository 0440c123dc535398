import numpy as np
import onnx
import pytest
from support.models import model, weights

from strop.errors import ModelError, UsageError
from strop.frontend import load_graph


def small():
    return model("float[2,3] x", "y = MatMul(x, w)", w=weights(3, 4))


def weight_of(graph):
    return graph.nodes[0].inputs[1].data


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:12\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>", "HTML"),
        (b"PK\x03\x04archive/data.pkl", "zip archive"),
        (b"some notes about a model", "not an ONNX model"),
        (small().SerializeToString()[:60], "truncated"),
    ],
)
def test_says_what_a_file_is_instead(tmp_path, content, complaint):
    path = tmp_path / "net.onnx"
    path.write_bytes(content)
    with pytest.raises(ModelError, match=rf"net\.onnx .*{complaint}"):
        load_graph(path)


def test_every_truncation_is_refused(tmp_path):
    content, path = small().SerializeToString(), tmp_path / "net.onnx"
    for length in range(1, len(content)):
        path.write_bytes(content[:length])
        with pytest.raises(ModelError):
            load_graph(path)


def test_paths_that_hold_no_file(tmp_path):
    with pytest.raises(ModelError, match="does not exist"):
        load_graph(str(tmp_path / "absent.onnx"))
    with pytest.raises(ModelError, match="is a directory"):
        load_graph(tmp_path)
    with pytest.raises(UsageError, match="not int"):
        load_graph(3)


@pytest.fixture
def external(tmp_path):
    path = tmp_path / "net.onnx"
    onnx.save(small(), path, save_as_external_data=True, location="net.data", size_threshold=0)
    return path


def test_reads_external_data(external):
    np.testing.assert_array_equal(weight_of(load_graph(external)), weights(3, 4))


def test_names_external_data_that_is_short_or_missing(external):
    data = external.with_suffix(".data")
    data.write_bytes(data.read_bytes()[:-4])
    with pytest.raises(ModelError, match=r"weight 'w'.*'net\.data'"):
        load_graph(external)
    data.unlink()
    with pytest.raises(ModelError, match=r"weight 'w'.*'net\.data'"):
        load_graph(external)


def test_external_data_must_lie_in_the_models_folder(external):
    proto = onnx.load(external, load_external_data=False)
    with pytest.raises(ModelError, match="only from a model's path"):
        load_graph(proto)
    proto.graph.initializer[0].external_data[0].value = "../net.data"
    inner = external.parent / "inner" / "net.onnx"
    inner.parent.mkdir()
    inner.write_bytes(proto.SerializeToString())
    with pytest.raises(ModelError, match="unusable"):
        load_graph(inner)


def test_reads_sparse_weights():
    proto = model("float[2,2] x", "y = MatMul(x, w)")
    values = onnx.numpy_helper.from_array(np.float32([5, 6]), "w")
    indices = onnx.numpy_helper.from_array(np.array([1, 2]))
    proto.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, indices, [2, 2]))
    assert weight_of(load_graph(proto)).tolist() == [[0, 5], [6, 0]]


def test_leaves_the_callers_model_unchanged():
    proto = small()
    load_graph(proto)
    assert proto == small()
