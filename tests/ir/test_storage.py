import json
import os

import numpy as np
import pytest

import migx
from tests.helpers.arrays import BFLOAT16
from tests.helpers.assertions import assert_close, assert_same_bits
from tests.helpers.environment import ROOT, import_optional, run_python
from tests.helpers.programs import build_roi_program, make_feeds


@pytest.fixture
def path(tmp_path):
    migx.save(build_roi_program()[0], tmp_path / "head.json")
    return tmp_path / "head.json"


def test_literals_and_placement_are_exact(path):
    values = np.array([np.nan, np.inf, -np.inf, -0.0, 1 / 3])
    literals = [values.astype(dtype) for dtype in ("f2", "f4", "f8", BFLOAT16)]
    literals += [np.array(2**63 - 1), np.zeros((0, 3), "u1"), np.array([[True, False]]).T]
    program = migx.Program()
    module = program.get_main_module()
    with migx.Device(tiles=9, tile_bytes=1000, threads=1):
        module.add_return([module.add_literal(value) for value in literals])
    migx.save(program, path)
    assert str(migx.load(path)) == str(program)
    assert_same_bits(tuple(migx.load(path).run()), tuple(literals))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_reformatted_file_is_the_same_program(path, encoding):
    text = json.dumps(json.loads(path.read_text()), indent="\t", sort_keys=True)
    path.write_text(text, encoding, newline="\r\n")
    assert_same_bits(migx.load(path).run(make_feeds())[0], build_roi_program()[0].run(make_feeds())[0])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "reads format version 1, got 2"),
        ("migx-program", "other", "not a migx program"),
        ("[0, 1, 2]", "[0, 1, 3]", "instruction 3: inputs: expected .* below 3"),
        ("[0, 1, 2]", "[1, 0, 2]", r"instruction 3: roialign: input 0 \(x\)"),
        ('"roialign"', '"os.system"', "instruction 3: operator: expected one of"),
        ('"output_width": 2', '"output_width": -2', "instruction 3: roialign: output_width"),
        ('"mode": "avg"', '"mode": "avg", "mode": "max"', "duplicate key 'mode'"),
        ('"int64"', '"object"', "instruction 2: dtype"),
        ('"parameter": "x"', '"literal": "AAAA"', "instruction 0: literal: expected 768 bytes"),
        ('"returns": [3]', '"returns": [-1]', "returns"),
        ('"returns": [3]', '"returns": ' + "[" * 70 + "]" * 70, "deeper than 64"),
        ('"returns": [3]', '"returns": ' + "[" * 100_000, "deeper than 64"),
        ("\n]}", "", "not valid JSON: .* line"),
    ],
    ids=lambda text: text[:30],
)
def test_corrupted_file_error_names_the_location(path, old, new, message):
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(migx.FormatError, match=f"head.json: .*{message}"):
        migx.load(path)


def test_failed_save_keeps_the_old_file(path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match=r"head\.json"):
        migx.save(migx.Program(), path)
    assert (path.read_bytes(), os.listdir(path.parent)) == (before, ["head.json"])


def test_saving_keeps_permissions_and_links(path):
    path.chmod(0o600)
    link = path.with_name("link.json")
    link.symlink_to(path)
    migx.save(migx.Program(), link)
    assert link.is_symlink()
    assert (path.stat().st_mode & 0o777, migx.load(path).get_parameter_names()) == (0o600, [])


@pytest.mark.parametrize("target", ["cpu", "ref"])
def test_format_version_1_loads_and_reproduces_its_results(target):
    """The saved files must never change. They contain every operator of format version 1."""
    import_optional("onnxruntime")
    program, arrays = migx.load(ROOT / "tests/saved/version1.json"), np.load(ROOT / "tests/saved/version1.npz")
    assert len({item.name for item in program.get_main_module()}) == 2 + 38
    program.compile(target)
    for index, actual in enumerate(program.run({name: arrays[name] for name in program.get_parameter_names()})):
        assert_close(actual, arrays[f"arr_{index}"], 10)


def test_write_protected_file_is_not_replaced():
    code = """
        import pathlib, tempfile
        program = migx.Program()
        program.get_main_module().add_parameter("x", migx.Shape("float32", (1,)))
        if os.geteuid() == 0:  # root is exempt from permission checks
            os.seteuid(65534)
        with tempfile.TemporaryDirectory() as directory:
            path = pathlib.Path(directory, "release.json")
            path.write_text("protected")
            path.chmod(0o444)
            try:
                migx.save(program, path)
            except PermissionError:
                print(path.read_text())
    """
    assert run_python(code) == "protected\n"


@pytest.mark.parametrize("pattern", ["{}/old.json/", "{}/absent/../old.json", "{}/new.json/", "{}"])
def test_path_that_open_rejects_raises(pattern, tmp_path):
    (tmp_path / "old.json").write_text("old")
    with pytest.raises(OSError):
        migx.save(build_roi_program()[0], pattern.format(tmp_path))
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("old.json", "old")]


def test_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        migx.save(build_roi_program()[0], pipe)
        assert json.load(reader)["format"] == "migx-program"
    assert pipe.is_fifo()
