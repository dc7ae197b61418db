import os

import pytest
from filelock import FileLock


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.vllm)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Trained once, by whichever worker asks first."""
    from helpers.tiny_models import write_dense

    own = tmp_path_factory.getbasetemp()
    folder = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "tiny"
    with FileLock(folder.with_suffix(".lock")):
        return folder if folder.exists() else write_dense(folder)
