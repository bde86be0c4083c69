import contextlib
import os
import signal
import sys
import zlib
from collections import Counter

import pytest

# Under `--target`, these test files run on the GPU's pipeline, and under `--isa` on older instructions.
# Their tests marked `cpu_only` are about the CPU's own.
DIFFERENTIAL = {
    "kernels", "random_graphs", "effects", "control_flow", "control_flow_ops", "data_dependent_sizes", "aliasing",
    "convolution", "indexing_ops", "layer_ops", "pointwise_ops", "reduction_ops", "symbolic_sizes", "long_attention",
    "sorting_ops", "resampling_and_bags", "special_functions", "linear_algebra", "complex_numbers", "ctc_loss",
}  # fmt: skip


def pytest_configure(config):
    if config.option.isa:
        os.environ["GRAPHKILN_MAX_ISA"] = config.option.isa
    # A shell starts a background job with Ctrl-C ignored, and the tests that send it would then fail or never end.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption(
        "--target",
        choices=("cpu", "interpreter", "cuda"),
        default="cpu",
        help="run the differential tests and tests/backends/gpu in Triton's interpreter or on a GPU",
    )
    parser.addoption("--isa", help="run the differential tests with no instructions beyond sse2, avx2 or avx512")
    parser.addoption(
        "--one-in", type=int, default=0, help="with --target or --isa, run only this share of the differential tests"
    )


def _is_listed(path):
    return path.parent.name == "gpu" or path.stem.removeprefix("test_") in DIFFERENTIAL


def _suits_triton(item):
    names_a_cpu = getattr(item, "callspec", None) and item.callspec.params.get("cpu")
    return _is_listed(item.path) and not names_a_cpu and not item.get_closest_marker("cpu_only")


def pytest_ignore_collect(collection_path, config):
    """Other tests may need packages that a GPU's machine lacks."""
    is_test = collection_path.name.startswith("test_")
    return (
        (config.option.target != "cpu" or config.option.isa) and is_test and not _is_listed(collection_path)
    ) or None


def pytest_terminal_summary(terminalreporter, config):
    if config.option.target == "cpu":
        return
    outcomes = "passed", "failed", "error", "skipped"
    counts = Counter(
        (x.nodeid.partition("::")[0], name) for name in outcomes for x in terminalreporter.stats.get(name, ())
    )
    terminalreporter.line(f"{config.option.target:50}" + "".join(f"{name:>9}" for name in outcomes))
    for file in sorted({file for file, _ in counts}):
        terminalreporter.line(f"{file:50}" + "".join(f"{counts[file, name]:9}" for name in outcomes))


def pytest_collection_modifyitems(config, items):
    if config.option.target != "cpu":
        items[:] = filter(_suits_triton, items)
    if share := config.option.one_in or int(bool(config.option.isa)):
        items[:] = (x for x in items if x.path.parent.name != "gpu" and zlib.crc32(x.nodeid.encode()) % share == 0)


@pytest.fixture(autouse=True)
def chosen_target(request, monkeypatch):
    if (target := request.config.option.target) == "cpu":
        yield
        return
    import torch

    from graphkiln.backends.gpu.target import gpu_target
    from graphkiln.compiler import driver
    from graphkiln.frontends.torch.tracing import trace as tracing

    if target == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no NVIDIA GPU")
    monkeypatch.setattr(driver, "CpuTarget", lambda: gpu_target(0 if target == "cuda" else None))
    monkeypatch.setattr(tracing, "Home", lambda device, _, budget, home=tracing.Home: home(device, True, budget))
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with torch.device("cuda") if target == "cuda" else contextlib.nullcontext():
        yield


@pytest.fixture(scope="session", autouse=True)
def private_cache_and_verification(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRAPHKILN_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("GRAPHKILN_VERIFY", "1")
        yield


@pytest.fixture(autouse=True)
def fresh_dynamo():
    """Dynamo remembers which sizes have changed, so one test would otherwise make another's symbolic."""
    yield
    if dynamo := sys.modules.get("torch._dynamo"):
        dynamo.reset()
