import os
from types import SimpleNamespace

import pytest
from filelock import FileLock
from helpers import configs
from quantstudy.config.loader import check_study
from quantstudy.hardware import detect_machine
from quantstudy.planning.planner import make_plan
from quantstudy.serving.launcher import Launcher

H100 = "9.0,80,1"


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
    folder = tmp_path_factory.mktemp("launcher")
    run = SimpleNamespace(folder=folder, log=lambda name: folder / f"{name}.log")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QUANTSTUDY_LOCKS", str(folder))  # or the studies of other tests would wait for it
        plan = SimpleNamespace(machine=detect_machine(), study=SimpleNamespace(devices=None), ready_variants=[])
        shared = Launcher(run, plan)
    with shared:
        yield shared


def _fully_checked(plan):
    assert [note for note in plan.notes if note.startswith("Not checked")] == []
    return plan


@pytest.fixture(scope="session")
def checked():
    """Plans a study for this machine, on which every library must have made its checks."""

    def plan(model, **parameters):
        study = check_study({"model": str(model), "modes": "eager", "fair_baseline": False, "schemes": []} | parameters)
        return _fully_checked(make_plan(study))

    return plan


@pytest.fixture(scope="session")
def config_folder(tmp_path_factory):
    folders = {}

    def write(config, quantization=None):
        key = repr((config, quantization))
        if key not in folders:
            folders[key] = configs.write_config(tmp_path_factory.mktemp("model"), config, quantization)
        return folders[key]

    return write


@pytest.fixture(scope="session")
def on_h100(config_folder):
    """Plans a study of a config for a GPU, with every library's checks."""

    def plan(config, gpus=H100, **parameters):
        study = check_study({"model": config_folder(config), "modes": "eager", "schemes": []} | parameters)
        return _fully_checked(make_plan(study, detect_machine(gpus)))

    return plan
