import os
from collections import Counter

os.environ["HF_HUB_OFFLINE"] = "1"  # huggingface_hub reads it on import

import pytest
from hypothesis import settings
from quantstudy.cache import work_folder
from quantstudy.processes.child import collect_garbage_rarely
from quantstudy.processes.inspector import inspecting
from quantstudy.redaction import VAULT
from quantstudy.serving import devices

collect_garbage_rarely()  # each worker imports torch
settings.register_profile("seeded", derandomize=True, max_examples=50, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """No test reads or fills the user's cache, or waits for another's cores: none depends on its timings."""
    os.environ["QUANTSTUDY_LOCKS"] = str(tmp_path_factory.mktemp("locks"))
    os.environ["OMP_NUM_THREADS"] = "1"
    os.environ["QUANTSTUDY_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def _one_inspector(_own_cache, pytestconfig):
    """Plans ask the real libraries, whose imports are slow. So they stay up, and their answers go to pytest's cache.

    An answer is keyed by all the code that gives it, so none is stale. `--cache-clear` asks everything again.
    """
    answers = work_folder("plans")
    answers.symlink_to(pytestconfig.cache.mkdir("answers"))
    with inspecting():
        yield


@pytest.fixture(autouse=True)
def _no_devices_of_other_tests(request, monkeypatch):
    """The launcher that the real tests share holds the cores until its worker ends."""
    if not request.node.get_closest_marker("vllm"):
        monkeypatch.setattr(devices, "_held", {})
        monkeypatch.setattr(devices, "_users", Counter())


@pytest.fixture(autouse=True)
def _no_secrets_of_other_tests():
    yield
    os.environ.pop(VAULT, None)
