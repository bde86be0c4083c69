"""The schedule model, on made-up times."""

import pytest
from differential import check, tensor

from graphkiln.diagnostics.report import report_of
from graphkiln.ir import ops


@pytest.fixture
def report():
    """A product that took 8 ms on one thread, then a scan that took 2 ms and cannot be shared."""
    a, b = tensor(600, 256), tensor(256, 512)
    bound = check([a, b], [ops.scan("add", ops.reshape(ops.contract("mk,kn->mn", a, b) * 0, [600 * 512]), 0)])
    bound._profiles.append([8e-3 if "contract" in kernel.ops else 2e-3 for kernel in bound.kernels])
    bound._profiled_threads[0] = 1
    return report_of([bound], [], 1)


def test_a_serial_kernel_comes_first_and_bounds_the_speed_up(report):
    assert report.scaling(1).seconds == pytest.approx(10e-3)
    scan, product = (scaling := report.scaling(16)).kernels
    assert ("scan" in scan.kernel.ops, scan.seconds, scan.busy_threads) == (True, pytest.approx(2e-3), 1)
    assert 12 < product.busy_threads <= 16
    assert 2.5e-3 < scaling.seconds < 2.7e-3
    assert scaling.busy_threads == pytest.approx(10e-3 / scaling.seconds, rel=0.01)


def test_a_profile_on_many_threads_replays_on_one(report):
    (bound,) = report._programs
    bound._profiles[0][:], bound._profiled_threads[0] = [replay.seconds for replay in bound.replayed(8)], 8
    assert report.scaling(1).seconds == pytest.approx(10e-3)


def test_a_replay_needs_a_profile_and_a_count(report):
    with pytest.raises(ValueError, match="positive integer, not 0"):
        report.scaling(0)
    report._programs[0]._profiles.clear()
    with pytest.raises(ValueError, match=r"graphkiln\.profile"):
        report.scaling(4)
