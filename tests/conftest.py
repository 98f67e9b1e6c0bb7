import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def shared_data():
    """The folder of public benchmark data, which is not part of the repository."""
    folder = Path(os.environ.get("FLOWLM_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        missing = pytest.fail if os.environ.get("FLOWLM_REQUIRE_ALL") else pytest.skip
        missing(f"no benchmark data at {folder}; set FLOWLM_TEST_DATA")
    return folder.resolve()


@pytest.fixture(scope="session")
def cache(tmp_path_factory):
    """A cache folder for tests that only add to it."""
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory, cache):
    """The output of the smoke recipe, trained in one go on one rank. Tests must not change it."""
    import runs

    return runs.train(tmp_path_factory.mktemp("unbroken"), cache, "train.keep_every=4")
