"""The passes that assign memory."""

import tracemalloc

import numpy as np
import pytest

import migx
from tests.helpers.arrays import channels_last, make_random_array
from tests.helpers.programs import add_operator, add_sppf_block, assert_program_matches_ref, build_program


@pytest.mark.parametrize("is_channels_last", [False, True])
@pytest.mark.parametrize("shape", [(1, 64, 20, 20), (3, 40, 21, 23), (2, 3, 5, 6)])
def test_producers_write_into_a_concat(shape, is_channels_last, isa):
    program = build_program(add_sppf_block, x=shape)
    x = channels_last(make_random_array(shape)) if is_channels_last else make_random_array(shape)
    assert_program_matches_ref(program, {"x": x})
    recorded = []
    [y] = program.run({"x": x}, watch=lambda item, args, result: recorded.append(result))
    assert [np.shares_memory(y, part) for part in recorded] == [True] * 4


def test_memory_is_reused_and_a_cached_run_allocates_only_its_results():
    def chain(x):
        for _ in range(6):
            x = add_operator(
                "sigmoid",
                add_operator("reshape", migx.average_pool(add_operator("add", x, x), 3, padding=1), dims=(1, 0, 0, -1)),
            )
        return x

    program, feeds = build_program(chain, x=(1, "C", "H", "W")), {"x": make_random_array((1, 8, 128, 128))}
    assert_program_matches_ref(program, feeds)
    assert {item.allocation for item in program.get_compiled_module()} == {None, 0, 1}
    program.run(feeds)  # a launch builds its tables in its second run
    tracemalloc.start()
    program.run(feeds)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < feeds["x"].nbytes / 10  # NumPy allocates nothing: the result is from the buffer pool


def test_data_dependent_sizes_update_concat_offsets():
    """The second input of the concatenation keeps its size while its offset changes."""
    program = migx.Program()
    module = program.get_main_module()
    x, cuts = module.add_parameter("x", migx.Shape("f4", [9])), module.add_parameter("cuts", migx.Shape("i8", [4]))
    bounds = [add_operator("slice", cuts, axes=(0,), starts=(i,), ends=(i + 1,)) for i in range(4)]
    add_operator(
        "concat", *[add_operator("relu", add_operator("slice", x, *bounds[i : i + 2], axes=(0,))) for i in range(3)]
    )
    for cut in (2, 2, 2, 3, 1, 2):
        assert program.run({"x": list(range(9)), "cuts": [0, cut, cut + 4, 9]})[0].tolist() == list(range(9))
