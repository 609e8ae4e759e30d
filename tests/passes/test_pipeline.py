"""The CPU target's passes together, against `ref`."""

import concurrent.futures

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import migx
from migx.targets.cpu import CpuTarget
from tests.helpers.arrays import channels_last, make_random_array
from tests.helpers.programs import (
    TargetWithPasses,
    add_operator,
    add_sppf_block,
    assert_program_matches_ref,
    build_program,
)


def test_new_size_does_not_recompile_and_threads_share_a_program():
    compiled = []
    program = build_program(
        lambda x: add_operator("relu", add_sppf_block(migx.interpolate(x, 2.0))), x=("N", 8, "H", 12)
    )
    program.compile(TargetWithPasses(passes=(compiled.append, *CpuTarget().passes)))

    def check(seed):
        x = make_random_array((1 + seed % 2, 8, 3 + seed % 20, 12), seed=seed)
        pools = [migx.interpolate(x, 2.0)]
        pools += [migx.max_pool(pools[0], 4 * n + 1, padding=2 * n) for n in (1, 2, 3)]
        np.testing.assert_array_equal(program.run({"x": x})[0], np.maximum(np.concatenate(pools, 1), 0))

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(check, [seed % 5 if seed % 3 else seed for seed in range(300)]))
    assert len(compiled) == 1


STEPS = [
    lambda a, b: add_operator("add", a, b),
    lambda a, b: add_operator("mul", add_operator("sigmoid", a), b),
    lambda a, b: add_operator("relu", a),
    lambda a, b: add_operator("identity", a),
    lambda a, b: migx.max_pool(a, 3, padding=1),
    lambda a, b: migx.max_pool(a, 3, padding=1, return_indices=True)[0],
    lambda a, b: add_operator("transpose", a, permutation=(0, 1, 3, 2)),
    lambda a, b: add_operator("slice", a, axes=(2,), starts=(-1,), ends=(-99,), steps=(-1,)),
    lambda a, b: add_operator("add", migx.interpolate(migx.average_pool(a, 2, 2), 2.0, "linear"), b),
    lambda a, b: add_operator("slice", add_operator("concat", a, b, axis=1), axes=(1,), starts=(1,), ends=(5,)),
    lambda a, b: migx.average_pool(
        add_operator("concat", add_operator("concat", a, b, axis=3), b, axis=-1), (1, 3), (1, 3)
    ),
    lambda a, b: add_operator("gather", add_operator("concat", a, b), np.array([3, 0])),
]


@given(st.data())
def test_random_programs_match_ref(data):
    def build(x):
        values = [x]
        for step in data.draw(st.lists(st.sampled_from(STEPS), min_size=1, max_size=10)):
            values.append(step(*(data.draw(st.sampled_from(values[-4:])) for _ in range(2))))
        return [values[-1], *data.draw(st.lists(st.sampled_from(values), max_size=2))]

    x = make_random_array((2, 4, 6, 6))
    program = build_program(build, x=data.draw(st.sampled_from([x.shape, ("N", 4, "S", "S")])))
    assert_program_matches_ref(program, {"x": channels_last(x) if data.draw(st.booleans()) else x})
