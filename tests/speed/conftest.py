import pytest
import torch

from flowlm_launch.bench.options import BenchOptions


@pytest.fixture
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("no GPU")
    return torch.device("cuda", 0)


@pytest.fixture
def options(tmp_path):
    return lambda size, *overrides: BenchOptions(size, (f"cache.dir={tmp_path}", *overrides))
