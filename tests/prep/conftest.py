import pytest

from prep.corpora import Workbench


@pytest.fixture
def bench(tmp_path):
    """A byte-level tokenizer and an empty cache."""
    return Workbench(tmp_path)
