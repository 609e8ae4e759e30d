import os

import pytest
from hypothesis import HealthCheck, settings

import migx
from migx.kernels.runtime import isa as isa_selection

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Without a GPU, Triton interprets its kernels. It reads this when it is imported.
os.environ.setdefault("TRITON_INTERPRET", str(int(not any(map(os.path.exists, ["/dev/nvidiactl", "/dev/kfd"])))))
pytest.register_assert_rewrite("tests.helpers")

settings.register_profile(
    "seeded",
    derandomize="MIGX_EXAMPLES" not in os.environ,
    max_examples=int(os.environ.get("MIGX_EXAMPLES", 60)),
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(params=[isa_selection.current] if "MIGX_ISA" in os.environ else isa_selection.AVAILABLE)
def isa(request):
    """Run the test on each available instruction set, or only on the one that MIGX_ISA selects."""
    previous_isa = isa_selection.current
    isa_selection.select_isa(request.param)
    migx.empty_cache()
    yield request.param
    isa_selection.select_isa(previous_isa)
    migx.empty_cache()
