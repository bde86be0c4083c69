"""The check that an engine's results agree with a reference's. It imports no PyTorch."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

Array = np.ndarray[Any, Any]
FIRST_STEPS = 3
ROUNDING_FACTOR = 1.5  # over eager's own error, for models that amplify rounding past the tolerances


class Trial(NamedTuple):
    """The results of the first steps, and the change that those steps made to the weights."""

    results: Array
    updates: Array


class Tolerances(NamedTuple):
    """Bounds on relative errors. Adam turns a gradient of rounding noise into a full step, so updates get more room."""

    results: float = 1e-3
    updates: float = 5e-2


def relative_error(actual: Array, expected: Array) -> float:
    """The norm of the difference over the norm of `expected`. It is 1 if the shapes differ."""
    if actual.shape != expected.shape:
        return 1
    error = np.linalg.norm(actual - expected)
    return float(error and error / np.linalg.norm(expected))


def trial(runner: Any) -> Trial:
    before = runner.weights()
    results = np.array([np.array(runner.step().tolist()) for _ in range(FIRST_STEPS)])
    changes = [(new - old).ravel() for new, old in zip(runner.weights(), before, strict=True)]
    return Trial(results, np.concatenate(changes))


def require_agreement(
    ours: Trial, eagers: Trial, tolerances: Tolerances | None = None, exact: Callable[[], Trial] | None = None
) -> None:
    """Exits unless `ours` is within the tolerances of eager's, or about as near to the `exact` trial as eager's is."""
    for part, (what, limit) in enumerate((tolerances or Tolerances())._asdict().items()):
        if (error := relative_error(ours[part], eagers[part])) <= limit:
            continue
        if exact:
            our_error, eagers_error = (np.linalg.norm(tried[part] - exact()[part]) for tried in (ours, eagers))
            if our_error <= ROUNDING_FACTOR * eagers_error:
                continue
        sys.exit(f"{what} differ from eager's by {error:.3g} of their norm, and the limit is {limit:.3g}")
