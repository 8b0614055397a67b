import pytest
import torch

from fxlab._torch import inductor


def pytest_configure(config):
    torch.set_num_threads(1)  # tests run in as many processes as there are cores


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True, scope="session")
def private_engine_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FXLAB_CACHE_DIR", str(tmp_path_factory.mktemp("engines")))
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def reference_kernels(monkeypatch, recwarn):
    """Run fused ops as their references, for tests that are about graphs: a kernel takes a second to compile."""
    monkeypatch.setattr(inductor, "missing_compiler", lambda device: "no C++ compiler was found")
