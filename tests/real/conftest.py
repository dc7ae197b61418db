import os

import pytest
from filelock import FileLock
from quantstudy.hardware import detect_machine
from quantstudy.serving.launcher import Launcher


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.vllm)


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """Gives the model that one of `tiny_models` writes. Each is trained once, by whichever worker asks first."""
    own = tmp_path_factory.getbasetemp()
    shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own

    def trained(write):
        folder = shared / write.__name__.removeprefix("write_")
        with FileLock(folder.with_suffix(".lock")):
            return folder if folder.exists() else write(folder)

    return trained


@pytest.fixture(scope="session")
def tiny_model(trained):
    from helpers.tiny_models import write_dense

    return trained(write_dense)


@pytest.fixture(scope="session")
def launcher(tmp_path_factory):
    """For `in_process.servers_from`."""
    with Launcher(detect_machine(), tmp_path_factory.mktemp("launcher") / "launcher.log") as shared:
        yield shared
