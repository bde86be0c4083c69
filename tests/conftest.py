import sys

import pytest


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
