import json
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest

import migx
from migx.cli import main
from tests.helpers.arrays import make_random_array
from tests.helpers.environment import import_optional
from tests.helpers.onnx_models import make_single_node_model

X = make_random_array((1, 8, 40, 40))


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    """Return a function that runs a command line in a directory with a program, a model and their inputs."""
    monkeypatch.chdir(tmp_path)
    program = migx.Program()
    module = program.get_main_module()
    x = module.add_parameter("x", migx.Shape("float32", ("N", 8, 40, 40)))
    y = migx.interpolate(migx.max_pool(x, 2, 2), 8.0, "linear")
    module.add_return([module.add_instruction(migx.op("argmax", axis=1), [y]), migx.average_pool(x, 3)])
    migx.save(program, "head.json")
    model, _ = make_single_node_model("MaxPool", [X], {"kernel_shape": [2, 2]}, 18)
    model.graph.output[0].name = model.graph.node[0].output[0] = "file"
    onnx.save(model, "pool.onnx")
    np.save("x.npy", X)
    np.savez("in.npz", in0=X)

    def run(command_line, status=0):
        assert main(command_line.split()) == status
        out, error = capsys.readouterr()
        assert len(error.splitlines()) == status
        return error or out

    return run


def test_read(run_command):
    assert "= argmax[axis=1]" in run_command("read head.json")
    assert "resize_argmax" in run_command("read head.json --passes")
    run_command("read pool.onnx -o pool.json")
    assert run_command("read pool.json") == run_command("read pool.onnx")


def test_run(run_command):
    run_command("run pool.onnx -i x.npy -o y.npy")
    run_command("run pool.onnx -i in.npz -o y.npz --target ref")
    for actual in (np.load("y.npy"), np.load("y.npz")["file"]):
        np.testing.assert_array_equal(actual, migx.max_pool(X, 2))
    assert "output1: float32(3, 8, 38, 38)" in run_command("run head.json --size N=3")
    assert "int64(1, 1, 160, 160)" in run_command("run head.json -i x=x.npy")


def test_verify_reports_the_first_mismatching_instruction(run_command, monkeypatch):
    assert "agrees with ref: 3 instructions" in run_command("verify head.json")
    monkeypatch.setattr(migx.ops.Pooling, "specialize_call", lambda op, *_: lambda args, _: op.run(args) + 0.01)
    assert "%1 = pooling[mode='max'" in run_command("verify head.json", 1)


def test_perf(run_command):
    rows = json.loads(run_command("perf head.json --json --runs 2"))["instructions"]
    assert {row["name"] for row in rows if row["ms"] > 0} == {"pooling", "resize_argmax"}
    assert "ms in total" in run_command("perf pool.onnx")


def test_perf_times_onnxruntime_beside_migx(run_command):
    import_optional("onnxruntime")
    summary = json.loads(run_command("perf pool.onnx --json --runs 2"))
    assert min(summary["run_ms"], summary["onnxruntime_ms"]) > 0
    assert "ms with ONNX Runtime alone" in run_command("perf pool.onnx")
    assert "ONNX Runtime" not in run_command("perf head.json")


def test_plan_draws_each_tile(run_command):
    assert "on 3 of 3 tiles" in run_command("plan head.json --tiles 3 --size N=3 --picture tiles.svg")
    assert {title.text for title in ElementTree.parse("tiles.svg").iterfind(".//{*}title")} >= {"tile 0", "tile 2"}


def test_op_and_info(run_command):
    assert "roialign" in run_command("op")
    assert "lp_order = 2" in run_command("op pooling")
    assert migx.__version__ in run_command("info")


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("read missing.json", "No such file or directory: 'missing.json'"),
        ("read x.npy", "x.npy: not valid JSON"),
        ("read cut.json", "cut.json: not valid JSON"),
        ("read cut.onnx", "cut.onnx is not an ONNX file, or is truncated"),
        ("read edited.json", "edited.json: instruction 1: pooling: mode: expected one of"),
        ("run head.json -i cut.npy", "cut.npy: not a valid .npy or .npz file"),
        ("run head.json -i y=x.npy", "--input: expected one of 'x', got 'y'"),
        ("run head.json -i in.npz", "--input: expected one of 'x', got 'in0'"),
        ("run head.json --size M=2", "--size: expected one of 'N', got 'M'"),
        ("run head.json --size N=two", "--size: expected a size"),
        ("run head.json --size N=99999999999", "would need"),
        ("run head.json --shape x=1,2", "expected shape (N, 8, 40, 40)"),
        ("run head.json -o y.npy", "ends in .npz, as there are 2 results"),
        ("run head.json -o nowhere/y.npz", "nowhere/y.npz"),
        ("perf head.json --runs 0", "runs: expected at least 1"),
        ("op pool", "expected one of"),
    ],
)
def test_errors_print_one_line_and_write_no_file(command_line, message, run_command, tmp_path):
    for name in ("head.json", "pool.onnx", "x.npy"):
        (tmp_path / f"cut.{name.split('.')[1]}").write_bytes((tmp_path / name).read_bytes()[:70])
    (tmp_path / "edited.json").write_text((tmp_path / "head.json").read_text().replace('"max"', '"most"'))
    before = set(tmp_path.iterdir())
    assert message in run_command(command_line, 1)
    assert set(tmp_path.iterdir()) == before


def test_help_has_examples_and_usage_errors_print_one_line():
    help_process, usage_process = (
        subprocess.run([sys.executable, "-m", "migx", "run", *arguments], capture_output=True, text=True)
        for arguments in (["--help"], [])
    )
    assert (help_process.returncode, "migx run head.json" in help_process.stdout) == (0, True)
    assert (usage_process.returncode, usage_process.stderr.count("\n")) == (2, 1)


@pytest.mark.parametrize(
    "command_line",
    [
        "plan head.json --picture head.json",
        "plan head.json --picture link.svg",
        "read head.json --passes -o ./head.json",
        "run pool.onnx -i x.npy -o x.npy",
        "run pool.onnx -i in0=x.npy -o ./x.npy",
        "run pool.onnx -i in.npz -o in.npz",
        "run external.onnx -o weights.npy",
    ],
)
def test_output_path_cannot_overwrite_an_input(command_line, run_command, tmp_path):
    (tmp_path / "link.svg").symlink_to("head.json")
    model = onnx.load("pool.onnx")
    model.graph.initializer.append(onnx.numpy_helper.from_array(X, "in0"))
    onnx.save(model, "external.onnx", save_as_external_data=True, location="weights.npy")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    message = run_command(command_line, status=1)
    assert "would replace the input" in message or ".svg" in message
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
