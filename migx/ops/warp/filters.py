"""The filters of warps, as data: each tap's weight is a polynomial in the fraction of the position."""

import functools
import math

import numpy as np

from migx.dtypes import Array

# In the order of `migx.geometry.borders.Border`.
BORDER_MODES = ("constant", "replicate", "reflect", "mirror", "wrap", "scipy_constant", "scipy_wrap")
SPLINE_MODES = ("nearest", "linear", "bspline2", "bspline", "bspline4", "bspline5")  # by order
MODES = (*SPLINE_MODES, "cubic", "lanczos4")
CUBIC_COEFFICIENT = -0.75


@functools.cache
def get_polynomials(mode: str) -> Array:
    """Return a row of coefficients for each tap, from the constant term on.

    With an odd number of taps, the fraction is that of the position plus one half.
    """
    if mode == "cubic":
        a = CUBIC_COEFFICIENT
        return np.array([[0, a, -2 * a, a], [1, 0, -a - 3, a + 2], [0, -a, 2 * a + 3, -a - 2], [0, 0, a, -a]])
    if mode == "lanczos4":
        return _fit_lanczos()
    order = SPLINE_MODES.index(mode)
    coefficients = [
        [
            math.comb(order, power)
            * sum((-1) ** j * math.comb(order + 1, j) * (piece - j) ** (order - power) for j in range(piece + 1))
            for power in range(order + 1)
        ]
        for piece in range(order, -1, -1)
    ]
    return np.array(coefficients) / math.factorial(order)


def _fit_lanczos() -> Array:
    """Return polynomials of degree 10 that are exact at the fraction 0, and within 1e-7 elsewhere."""
    fractions, taps = np.linspace(0, 1, 33), np.arange(-3, 5)
    weights = np.sinc(distances := fractions[:, None] - taps) * np.sinc(distances / 4)
    weights = weights / weights.sum(1, keepdims=True) - (taps == 0)
    terms = np.linalg.lstsq(fractions[:, None] ** np.arange(1, 11), weights)[0]
    return np.vstack([taps == 0, terms]).T.copy()


@functools.cache
def get_prefilter(order: int, is_float64: bool) -> Array:
    """Return the taps, as a column, that turn samples into B-spline coefficients.

    They invert the sampled spline. They decay exponentially, and end where they fall below the dtype's precision.
    """
    samples = np.polynomial.polynomial.polyval(0.5 * (order % 2 == 0), get_polynomials(SPLINE_MODES[order]).T)
    response = np.fft.irfft(1 / np.abs(np.fft.rfft(samples, 256)))[:128]
    response = response[np.abs(response) > (1e-13 if is_float64 else 2e-7)]
    taps = np.concatenate([response[:0:-1], response])
    return (taps / taps.sum())[:, None]
