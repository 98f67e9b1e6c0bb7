import os
import shutil
from importlib.util import find_spec

import pytest


def _require(present, reason):
    if not present:
        (pytest.fail if os.environ.get("FLOWLM_REQUIRE_ALL") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def bubblewrap():
    _require(shutil.which("bwrap"), "needs bubblewrap: apt-get install bubblewrap")


@pytest.fixture(scope="session")
def code_extra():
    _require(find_spec("evalplus"), "needs EvalPlus: pip install '.[code]'")
