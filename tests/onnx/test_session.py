"""`InferenceSession` against ONNX Runtime's."""

import pickle
import re

import numpy as np
import onnx
import onnx.parser
import pytest

import migx.onnx
from migx.onnx.equivalence import check_equivalence
from tests.helpers.arrays import channels_last, make_random_array
from tests.helpers.environment import import_optional
from tests.helpers.onnx_models import record_fallback_runs

onnxruntime = import_optional("onnxruntime")

FEEDS = {"x": make_random_array((1, 2, 8, 8)), "rois": np.float32([[0, 0, 5, 6], [1, 2, 7, 4]]), "flag": np.array(True)}
ALIGN = "index = Constant<value = int64[2] {0, 0}>() t = Tanh(x) r = RoiAlign<output_height = 2>(t, rois, index)"
BODIES = {
    "not partitioned": ("t = Tanh(x) y = MaxPool<kernel_shape = [2, 2]>(t)", ["onnxruntime"]),
    "no convolution": ("t = Relu(x) y = MaxPool<kernel_shape = [2, 2]>(t)", ["onnxruntime", "pooling"]),
    "only migx": ("t = MaxPool<kernel_shape = [2, 2]>(x) y = Concat<axis = 1>(t, t)", ["pooling", "concat"]),
    "only the last of alternating stages": (
        "p = MaxPool<kernel_shape = [2, 2]>(x) t = Sigmoid(p) y = AveragePool<kernel_shape = [2, 2]>(t)",
        ["onnxruntime", "pooling"],
    ),
    "an elementwise node and a transposition after a resize": (
        """t = Tanh(x) s = Constant<value = float[4] {1, 1, 2, 2}>() u = Resize(t, , s) v = Sigmoid(u)
        y = Transpose<perm = [0, 2, 3, 1]>(v)""",
        ["onnxruntime", "resize", "onnxruntime"],
    ),
    "a quantized convolution after the partition boundary": (
        f"""{ALIGN} s = Constant<value = float {{0.02}}>() z = Constant<value = uint8 {{128}}>()
        k = Constant<value = uint8[1, 2, 1, 1] {{3, 250}}>() q = QuantizeLinear(r, s, z) d = DequantizeLinear(q, s, z)
        e = DequantizeLinear(k, s, z) c = Conv(d, e) p = QuantizeLinear(c, s, z) y = DequantizeLinear(p, s, z)""",
        ["onnxruntime", "roialign", "onnxruntime"],
    ),
    "trailing resize and add": (
        "t = Tanh(x) s = Constant<value = float[4] {1, 1, 2, 2}>() u = Resize(t, , s) y = Add(u, w)",
        ["onnxruntime", "resize_add"],
    ),
    "an If that captures": (
        f"""{ALIGN} k = Neg(w) y = If(flag) <
            then_branch = a () => (float[] o) {{ m = ReduceSum(t) n = Add(r, m) o = Mul(n, k) }},
            else_branch = b () => (float[] o) {{ o = Identity(t) }}>""",
        ["onnxruntime", "roialign", "onnxruntime"],
    ),
    "a Loop that captures two levels up": (
        f"""{ALIGN} n = Constant<value = int64 {{3}}>() m = ReduceSum<keepdims = 0>(t)
        y = Loop(n, flag, r) <body = a (int64 i, bool c, float[] v) => (bool d, float[] o) {{
            d = Identity(c)
            o = If(c) <then_branch = b () => (float[] p) {{ p = Add(v, m) }},
                       else_branch = e () => (float[] p) {{ p = Add(v, w) }}> }}>""",
        ["onnxruntime", "roialign", "onnxruntime"],
    ),
    "a sequence and strings across the partition boundary": (
        f"""{ALIGN} q = SequenceConstruct(x, t) s = Cast<to = 8>(rois) j = Constant<value = int64 {{0}}>()
        u = SequenceInsert(q, r, j) v = SequenceAt(u, j) h = Cast<to = 8>(r) z = Constant<value = int64[1] {{-1}}>()
        f = Reshape(h, z) g = Reshape(s, z) l = Concat<axis = 0>(f, g) e = Cast<to = 1>(l) m = ReduceSum(e)
        y = Add(v, m)""",
        ["onnxruntime", "roialign", "onnxruntime"],
    ),
}


def make_model(body):
    return onnx.parser.parse_model(
        f"""<ir_version: 9, opset_import: ["" : 18]>
        g (float[1, 2, H, W] x, float[R, 4] rois, bool flag) => (float[] y, float[] t) <float w = {{3}}> {{ {body} }}"""
    )


def assert_same_error(call):
    errors = []
    for session_class in (migx.onnx.InferenceSession, onnxruntime.InferenceSession):
        with pytest.raises(Exception) as caught:  # ONNX Runtime's errors share no narrower base
            call(session_class)
        errors.append((caught.type, re.sub(r"0x\w+", "", str(caught.value))))
    assert errors[0] == errors[1]


@pytest.mark.parametrize("name", BODIES)
def test_session_matches_onnx_runtime(name, tmp_path):
    body, names = BODIES[name]
    data = make_model(body).SerializeToString()
    session, runtime_session = migx.onnx.InferenceSession(data), onnxruntime.InferenceSession(data)
    fallback_runs = record_fallback_runs(session)
    module = session.program.get_compiled_module()
    assert [item.name for item in module if item.name[0] != "@" and item.name != "get_tuple_elem"] == names
    assert isinstance(session, onnxruntime.InferenceSession)
    assert list(map(str, session.get_inputs() + session.get_outputs())) == list(
        map(str, runtime_session.get_inputs() + runtime_session.get_outputs())
    )
    for flag, outputs in ((True, None), (False, ["t", "y"]), (True, ["y"])):
        feeds = FEEDS | {"flag": np.array(flag)}
        for actual, expected in zip(session.run(outputs, feeds), runtime_session.run(outputs, feeds), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5, strict=True)
            assert actual.strides == expected.strides
    assert len(fallback_runs) == (3 if names == ["onnxruntime"] else 0)
    migx.save(session.program, tmp_path / "saved.json")
    for program in (migx.load(tmp_path / "saved.json"), pickle.loads(pickle.dumps(session.program))):
        np.testing.assert_allclose(program.run(FEEDS)[0], runtime_session.run(None, FEEDS)[0], rtol=1e-5, atol=1e-5)
    assert all(seconds > 0 for seconds in session.program.profile(FEEDS, 1).values())


def test_parse_onnx_error_suggests_inference_session():
    with pytest.raises(migx.FormatError, match=r"'Tanh' \(1\), 'Neg' \(1\), 'If' \(1\)\. migx.onnx.InferenceSession"):
        migx.parse_onnx(make_model(BODIES["an If that captures"][0]))


@pytest.mark.parametrize("body", ["no convolution", "trailing resize and add"])
def test_external_data_is_read_only_from_the_model_directory(body, tmp_path):
    model = make_model(BODIES[body][0].replace("Relu(x)", "Add(x, w)"))
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(np.float32(3), "w"))
    (tmp_path / "inner").mkdir()
    path, expected = tmp_path / "inner" / "model.onnx", migx.onnx.InferenceSession(model).run(None, FEEDS)[0]
    onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=0)
    np.testing.assert_array_equal(migx.onnx.InferenceSession(path).run(None, FEEDS)[0], expected)
    (tmp_path / "inner" / "weights").rename(tmp_path / "weights")
    (tmp_path / "inner" / "link").symlink_to(tmp_path / "weights")
    for location in ("../weights", str(tmp_path / "weights"), "link"):
        model.graph.initializer[0].external_data[0].value = location
        path.write_bytes(model.SerializeToString())
        with pytest.raises(migx.FormatError, match="external data"):
            migx.parse_onnx(path)
        assert_same_error(lambda session_class: session_class(path))


def test_unsupported_feeds_fall_back_to_onnx_runtime():
    model = make_model(BODIES["no convolution"][0])
    model.graph.input[0].type.tensor_type.shape.dim[3].dim_param = "H"
    session = migx.onnx.InferenceSession(model)
    assert session.run(["y"], FEEDS | {"x": make_random_array((1, 2, 4, 5))})[0].shape == (1, 2, 3, 4)
    assert session.get_providers() == ["CPUExecutionProvider"]


@pytest.mark.parametrize(
    ("output_names", "feeds"),
    [
        (["z"], FEEDS),
        ("y", FEEDS),
        (None, {"x": FEEDS["x"], "flag": FEEDS["flag"]}),
        (None, FEEDS | {"unknown": FEEDS["x"]}),
        (None, FEEDS | {"x": FEEDS["x"].astype(np.float64)}),
        (None, FEEDS | {"x": FEEDS["x"][:, :1]}),
        (None, FEEDS | {"x": FEEDS["x"][0]}),
        (None, list(FEEDS.values())),
    ],
)
def test_invalid_calls_raise_onnx_runtime_errors(output_names, feeds):
    data = make_model(BODIES["trailing resize and add"][0]).SerializeToString()
    assert_same_error(lambda session_class: session_class(data).run(output_names, feeds))


@pytest.mark.parametrize("source", [make_model("t = Relu(x) y = Nonsense(t)").SerializeToString(), b"x", "absent", 3])
def test_invalid_models_raise_onnx_runtime_errors(source):
    assert_same_error(lambda session_class: session_class(source))


ONES = {"x": np.ones((1, 2, 16, 16), np.float32)}


def make_weighted_model(weight):
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["" : 18]>
        scaled (float[N, 2, 16, 16] x) => (float[N, 2, H, W] y) <float[4] scales = {1, 1, 2, 2}> {
            product = Mul(x, w)
            y = Resize(product, , scales)
        }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight * ONES["x"], "w"))
    return model


def is_partitioned(session):
    return bool(session.program.get_main_module().find("resize"))


@pytest.mark.parametrize(("name", "value"), [("w", 7 * ONES["x"]), ("scales", np.float32([1, 1, 3, 3]))])
def test_options_replace_initializers(name, value, tmp_path):
    options, replacement = onnxruntime.SessionOptions(), onnxruntime.OrtValue.ortvalue_from_numpy(value)
    options.add_initializer(name, replacement)
    data = make_weighted_model(3).SerializeToString()
    session = migx.onnx.InferenceSession(data, options)
    [expected] = onnxruntime.InferenceSession(data, options).run([], ONES)
    np.testing.assert_array_equal(session.run(None, ONES)[0], expected, strict=True)
    np.testing.assert_array_equal(session.program.run(ONES)[0], expected, strict=True)
    with pytest.raises(migx.ProgramError, match="replace some of the model's weights"):
        migx.save(session.program, tmp_path / "saved.json")


def test_options_supply_external_data():
    model, options = make_weighted_model(3), onnxruntime.SessionOptions()
    onnx.external_data_helper.set_external_data(model.graph.initializer[1], "absent")
    model.graph.initializer[1].ClearField("raw_data")
    options.add_external_initializers(["w"], [weights := onnxruntime.OrtValue.ortvalue_from_numpy(7 * ONES["x"])])
    assert migx.onnx.InferenceSession(model, options).run(None, ONES)[0].mean() == weights.numpy().mean()


def test_options_apply_to_subgraphs_and_are_not_mutated():
    options = onnxruntime.SessionOptions()
    options.add_free_dimension_override_by_name("N", 1)
    options.add_session_config_entry("session.set_denormal_as_zero", "0")
    options.intra_op_num_threads = 1
    session = migx.onnx.InferenceSession(make_weighted_model(3), options)
    assert (is_partitioned(session), session.get_inputs()[0].shape[0]) == (True, 1)
    subgraph_options = session.program.get_main_module().find("onnxruntime")[0].op.session.get_session_options()
    assert subgraph_options.get_session_config_entry("session.set_denormal_as_zero") == "0"
    assert subgraph_options.intra_op_num_threads == 1
    for unchanged in (options, session.get_session_options()):
        with pytest.raises(RuntimeError):
            unchanged.get_session_config_entry("session.force_spinning_stop")


def test_optimized_model_and_the_profile_are_written(tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = migx.onnx.InferenceSession(make_weighted_model(3), options)
    session.run(None, ONES)
    assert "Resize" in (tmp_path / session.end_profiling()).read_text()
    assert len(onnx.load(tmp_path / "optimized.onnx").graph.node) >= 2
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "providers",
    [
        onnxruntime.get_available_providers(),
        [("CPUExecutionProvider", {})],
        ["CUDAExecutionProvider", "CPUExecutionProvider"],
    ],
)
def test_migx_runs_whenever_the_cpu_provider_would(providers):
    session = migx.onnx.InferenceSession(make_weighted_model(3), providers=providers, enable_fallback=False)
    assert is_partitioned(session) == ("CUDAExecutionProvider" not in session.get_providers())


def test_session_is_unaffected_by_changes_to_the_model_file(tmp_path, monkeypatch):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "temporary"))
    onnx.save(make_weighted_model(3), path := tmp_path / "model.onnx")
    session = migx.onnx.InferenceSession(path)
    assert not list((tmp_path / "temporary").iterdir())
    onnx.save(make_weighted_model(5), path)
    migx.save(session.program, tmp_path / "saved.json")
    results = session.run(None, ONES), session.run(None, ONES, onnxruntime.RunOptions())
    assert [y.mean() for [y] in (*results, migx.load(tmp_path / "saved.json").run(ONES))] == [3, 3, 3]
    session.set_providers(["CPUExecutionProvider"])  # makes ONNX Runtime read the file again
    assert session.run(None, ONES)[0].mean() == 5


def test_saving_an_unpartitioned_model_raises_if_its_file_changed(tmp_path):
    onnx.save(make_model(BODIES["not partitioned"][0]), path := tmp_path / "model.onnx")
    session = migx.onnx.InferenceSession(path)
    path.unlink()
    np.testing.assert_array_equal(session.program.run(FEEDS)[0], session.run(None, FEEDS)[0])
    with pytest.raises(migx.ProgramError, match="has changed"):
        migx.save(session.program, tmp_path / "saved.json")


@pytest.mark.parametrize("is_symbolic", [False, True])
def test_linked_external_data_is_read_by_onnx_runtime(is_symbolic, tmp_path):
    (snapshot := tmp_path / "snapshot").mkdir()
    (blobs := tmp_path / "blobs").mkdir()
    onnx.save(make_weighted_model(3), snapshot / "model.onnx", save_as_external_data=True, location="weights")
    for name in ("model.onnx", "weights"):
        (blobs / f"blob-{name}").hardlink_to(snapshot / name)
        if is_symbolic:
            (snapshot / name).unlink()
            (snapshot / name).symlink_to(f"../blobs/blob-{name}")
    session = migx.onnx.InferenceSession(snapshot / "model.onnx")
    assert (is_partitioned(session), session.run(None, ONES)[0].mean()) == (True, 3)


def test_ort_format_model_loads(tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "model.ort")
    onnxruntime.InferenceSession(make_weighted_model(3).SerializeToString(), options)
    session = migx.onnx.InferenceSession(tmp_path / "model.ort")
    assert session.run(None, ONES)[0].mean() == session.program.run(ONES)[0].mean() == 3


def test_channels_last_feeds_give_contiguous_outputs():
    session = migx.onnx.InferenceSession(make_model(BODIES["only migx"][0]))
    assert all(y.flags.c_contiguous for y in session.run(None, FEEDS | {"x": channels_last(FEEDS["x"])}))


def test_fallback_does_not_affect_later_runs():
    session = migx.onnx.InferenceSession(make_model(BODIES["only migx"][0]))
    fallback_runs = record_fallback_runs(session)
    session.run(None, FEEDS | {"x": FEEDS["x"] * np.nan})
    assert len(fallback_runs) == 1
    session.run(None, FEEDS)
    assert len(fallback_runs) == 1


def test_geometry_mismatch_is_checked_once_per_shape(monkeypatch):
    body = "t = Tanh(x) s = Constant<value = float[4] {1, 1, 1, 1.1}>() y = Resize(t, , s)"
    session = migx.onnx.InferenceSession(make_model(body))
    fallback_runs, checked_names = record_fallback_runs(session), []

    def record_check(instruction, args, result):
        checked_names.append(instruction.name)
        check_equivalence(instruction, args, result)

    monkeypatch.setattr("migx.onnx.session.check_equivalence", record_check)
    for _ in range(3):
        session.run(None, FEEDS)  # floor(8 * 1.1) is 8, so ONNX Runtime copies the input
    assert (len(fallback_runs), checked_names.count("resize")) == (3, 1)


def test_format_for_saving_does_not_affect_loading():
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.save_model_format", "ORT")
    session = migx.onnx.InferenceSession(make_model(BODIES["trailing resize and add"][0]), options)
    assert "resize_add" in str(session.program.get_compiled_module())


def test_set_providers_reads_the_options_again():
    options, weight = onnxruntime.SessionOptions(), onnxruntime.OrtValue.ortvalue_from_numpy(np.array(5, np.float32))
    model = make_model(BODIES["trailing resize and add"][0]).SerializeToString()
    sessions = [create(model, options) for create in (migx.onnx.InferenceSession, onnxruntime.InferenceSession)]
    options.add_initializer("w", weight)
    for session in sessions:
        session.set_providers(["CPUExecutionProvider"])
    np.testing.assert_allclose(*(session.run(["y"], FEEDS) for session in sessions), rtol=1e-6)


def test_seeded_random_numbers_continue_across_kinds_of_run():
    body = "t = RandomUniformLike<seed = 1.0>(x) s = Constant<value = float[4] {1, 1, 2, 2}>() y = Resize(t, , s)"
    model = make_model(body).SerializeToString()
    sessions = migx.onnx.InferenceSession(model), onnxruntime.InferenceSession(model)
    for run_options in (None, onnxruntime.RunOptions(), None):
        np.testing.assert_array_equal(*(session.run(["y"], FEEDS, run_options) for session in sessions))


@pytest.mark.parametrize("shape", [(1, 0, 4, 4), (1, 1, 2, 2, 2, 2)])
def test_pooling_rejects_what_onnx_runtime_rejects(shape):
    dims, kernel = ", ".join("ABCDEF"[: len(shape)]), [2] * (len(shape) - 2)
    model = onnx.parser.parse_model(
        f"""<ir_version: 9, opset_import: ["" : 18]>
        g (float[{dims}] x) => (float[] y) {{ y = AveragePool<kernel_shape = {kernel}>(x) }}"""
    )
    assert_same_error(lambda create: create(model.SerializeToString()).run(None, {"x": np.ones(shape, np.float32)}))
