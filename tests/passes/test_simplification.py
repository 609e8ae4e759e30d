"""The passes that remove instructions."""

import numpy as np
import pytest

import migx
from migx import passes
from tests.helpers.arrays import make_random_array
from tests.helpers.programs import add_operator, build_program, run_pass

X = {"x": make_random_array((2, 3, 8, 9))}


def test_common_subexpressions():
    def build(x):
        duplicates = [add_operator("mul", migx.max_pool(x, 2), np.float32(3)) for _ in range(2)]
        return [*duplicates, add_operator("mul", migx.max_pool(x, 3), np.float32(3))]

    names = run_pass(passes.eliminate_common_subexpressions, build_program(build, x=(2, 3, 8, 9)), X)
    assert names == ["pooling", "mul"] * 2


def test_constant_folding_turns_sizes_into_attributes():
    def build(x):
        return add_operator("resize", x, add_operator("mul", add_operator("dimensions_of", x), np.array([1, 1, 2, 3])))

    program = build_program(build, x=(2, 3, 8, 9))
    assert run_pass(passes.fold_constants, program, X) == ["resize"]
    assert program.get_compiled_module().returns[0].shape.lens == (2, 3, 16, 27)


@pytest.mark.parametrize(
    ("name", "attributes", "is_kept"),
    [
        ("identity", {}, False),
        ("convert", {}, False),
        ("concat", {}, False),
        ("reshape", {"dims": (0, 3, -1, 9)}, False),
        ("transpose", {"permutation": (0, 1, 2, 3)}, False),
        ("slice", {"axes": (2,), "starts": (0,), "ends": (99,)}, False),
        ("slice", {"axes": (2,), "starts": (-1,), "ends": (-99,), "steps": (-1,)}, True),
        ("pooling", {"lengths": (1, 1)}, False),
        ("pooling", {"lengths": (1, 1), "mode": "lpnorm"}, True),
        ("pooling", {"dyn_global": True}, True),
        ("resize", {"sizes": (2, 3, 8, 9), "mode": "cubic"}, False),
        ("resize", {"scales": (1, 1, 1.1, 1), "mode": "linear"}, True),
    ],
)
def test_identities(name, attributes, is_kept):
    program = build_program(lambda x: add_operator(name, x, **attributes), x=(2, 3, 8, 9))
    assert run_pass(passes.eliminate_identities, program, X) == [name] * is_kept
