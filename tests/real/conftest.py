import pytest


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.vllm)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from helpers.tiny_models import write_dense

    return write_dense(tmp_path_factory.mktemp("models") / "tiny")
