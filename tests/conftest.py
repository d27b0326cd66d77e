import importlib
import os

# Before torch is imported: ranks and test workers outnumber the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import hypothesis
import pytest

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--network", action="store_true", help="also run tests that download models")


def pytest_collection_finish():
    importlib.import_module("tests.frozen_heap")


def pytest_runtest_setup(item):
    if item.get_closest_marker("network") and not item.config.getoption("--network"):
        pytest.skip("downloads models; give --network")
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory, pytestconfig):
    with pytest.MonkeyPatch.context() as patch:
        if pytestconfig.getoption("--network"):
            from huggingface_hub.constants import HF_HUB_CACHE

            patch.setenv("HF_HUB_CACHE", HF_HUB_CACHE)  # One download for all ranks and runs.
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield
