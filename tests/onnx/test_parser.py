import onnx
import pytest

import migx
from tests.helpers.arrays import make_random_array, make_random_boxes
from tests.helpers.assertions import assert_same_bits
from tests.helpers.onnx_models import make_single_node_model

INPUTS = [make_random_array((1, 2, 6, 6)), *make_random_boxes(3, (6, 6))]


def test_path_bytes_and_model_proto_parse_identically(tmp_path):
    model, feeds = make_single_node_model("RoiAlign", INPUTS, {}, 16)
    onnx.save(model, tmp_path / "model.onnx")
    for source in (model, model.SerializeToString(), tmp_path / "model.onnx", str(tmp_path / "model.onnx")):
        assert_same_bits(migx.parse_onnx(source).run(feeds)[0], migx.op("roialign").run(INPUTS))


def test_symbolic_sizes_and_initializers():
    model, feeds = make_single_node_model("RoiAlign", INPUTS, {}, 16)
    model.graph.initializer.append(onnx.numpy_helper.from_array(feeds.pop("in0"), "in0"))
    model.graph.input[1].type.tensor_type.shape.dim[0].dim_param = "boxes"
    program = migx.parse_onnx(model)
    assert program.get_output_shapes() == [migx.Shape("float32", ("boxes", 2, 1, 1))]
    assert_same_bits(program.run(feeds)[0], migx.op("roialign").run(INPUTS))


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "message"),
    [
        ("Conv", INPUTS, {}, r"cannot run these nodes: 'Conv' \(1\)"),
        ("RoiAlign", INPUTS, {"aligned": 1}, r"node 0 \(RoiAlign\): unknown attributes \['aligned'\]"),
        ("RoiAlign", INPUTS, {"output_height": "7"}, "output_height: expected an integer"),
        ("GridSample", INPUTS[:1] * 2, {"mode": "linear"}, "mode: expected .*'bilinear'.*, got 'linear'"),
        ("RoiAlign", INPUTS[:2], {}, "expected 3 inputs"),
        ("RoiAlign", [INPUTS[0], None, INPUTS[2]], {}, "input 1 is missing"),
    ],
)
def test_invalid_node_error_names_the_node(op_type, inputs, attributes, message):
    with pytest.raises(migx.Error, match=message):
        migx.parse_onnx(make_single_node_model(op_type, inputs, attributes, 16)[0])


def test_grid_sample_rejects_old_mode_names_from_opset_20():
    with pytest.raises(migx.Error, match=r"mode: expected .*'cubic'.*, got 'bicubic'"):
        migx.parse_onnx(make_single_node_model("GridSample", INPUTS[:1] * 2, {"mode": "bicubic"}, 20)[0])


@pytest.mark.parametrize("length", [0, 2, 40])
def test_truncated_file_is_rejected(length):
    with pytest.raises(migx.FormatError):
        migx.parse_onnx(make_single_node_model("RoiAlign", INPUTS, {}, 16)[0].SerializeToString()[:length])
