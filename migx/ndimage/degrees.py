"""The sine and cosine of degrees, bit for bit as SciPy's: in a rotation by 45, the last bit decides whole diagonals."""

import functools
import math

# The minimax coefficients of Stephen Moshier's Cephes library, which SciPy uses, from the highest power.
SINE_TERMS = (
    1.58962301572218447952e-10, -2.50507477628503540135e-8, 2.75573136213856773549e-6, -1.98412698295895384658e-4,
    8.33333333332211858862e-3, -1.66666666666666307295e-1,
)  # fmt: skip
COSINE_TERMS = (
    1.13678171382044553091e-11, -2.08758833757683644217e-9, 2.75573155429816611547e-7, -2.48015872936186303776e-5,
    1.38888888888806666760e-3, -4.16666666666666348141e-2, 4.99999999999999999798e-1,
)  # fmt: skip


def compute_cosine_and_sine(degrees: float) -> tuple[float, float]:
    quarter_count = (math.floor(abs(degrees) / 45) + 1) // 2
    x = math.radians(abs(degrees) - 90 * quarter_count)
    sine_series, cosine_series = (
        x * x * functools.reduce(lambda total, term: total * (x * x) + term, terms)
        for terms in (SINE_TERMS, COSINE_TERMS)
    )
    cosine, sine = 1 - cosine_series, x + x * sine_series
    for _ in range(quarter_count % 4):
        cosine, sine = -sine, cosine
    return cosine, sine if degrees >= 0 else -sine
