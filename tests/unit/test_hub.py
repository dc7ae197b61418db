"""A hub that is slow, limits requests or is out of reach, and downloads that broke off."""

import json
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from helpers import configs
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError
from huggingface_hub.utils import httpx
from quantstudy.errors import BadInputError
from quantstudy.models import hub
from quantstudy.models.checkpoint import download, find_files
from safetensors.numpy import save_file

SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
TOO_MANY = HfHubHTTPError("429", response=httpx.Response(429, request=httpx.Request("GET", "http://localhost")))


@pytest.fixture
def failing_hub(monkeypatch, tmp_path):
    """Has a cache with the config and one of two shards, and a hub that raises whatever is put in the list."""
    errors = []
    snapshot = tmp_path / ("a" * 40)
    configs.write_config(snapshot, configs.SMOL_135M)
    save_file({"model.embed_tokens.weight": np.zeros((2, 2))}, snapshot / SHARDS[0])

    def answer(*arguments, **options):
        raise errors.pop(0) if len(errors) > 1 else errors[0]

    monkeypatch.setattr(huggingface_hub, "model_info", answer)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", answer)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_, **__: str(snapshot / "config.json"))
    for function in (hub.list_files, hub.fetch_file):
        monkeypatch.setattr(function.retry, "sleep", lambda seconds: None)
    return errors


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (TOO_MANY, "limiting your requests"),
        (httpx.ReadTimeout(""), "is slow"),
        (httpx.ConnectError(""), "cannot be reached"),
    ],
)
def test_half_a_cache_is_not_taken_for_whole(failing_hub, error, message):
    failing_hub.append(error)
    checkpoint = find_files("org/model")
    assert SHARDS[1] in checkpoint.missing_files()
    with pytest.raises(BadInputError, match=message):
        download(checkpoint)


def test_a_busy_hub_is_asked_again_and_an_absent_one_is_not(failing_hub):
    failing_hub += [TOO_MANY, httpx.ReadTimeout(""), httpx.ConnectError(""), KeyError("asked once too often")]
    assert "cannot be reached" in find_files("org/model").hub_problem


@pytest.mark.parametrize("has_index", [True, False])
def test_a_folder_that_lacks_a_shard_is_skipped(tmp_path, has_index):
    folder = configs.write_config(tmp_path, configs.SMOL_135M)
    save_file({"a": np.zeros(2)}, tmp_path / SHARDS[0])
    if has_index:
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": dict(enumerate(SHARDS))}))
    assert SHARDS[1] in configs.plan_for(folder, schemes=[]).variants[0].reason


def test_a_file_that_was_cut_short_is_skipped(tmp_path):
    folder = configs.write_config(tmp_path, configs.SMOL_135M)
    save_file({"a": np.zeros(200)}, tmp_path / "model.safetensors")
    (tmp_path / "model.safetensors").write_bytes((tmp_path / "model.safetensors").read_bytes()[:-8])
    assert "truncated" in configs.plan_for(folder, schemes=[]).variants[0].reason


def test_a_trainers_logs_are_not_asked_for(monkeypatch, tmp_path):
    snapshot = configs.write_config(tmp_path / ("a" * 40), configs.SMOL_135M)
    names = ["config.json", "tokenizer.json", "all_results.json", "trainer_state.json"]
    monkeypatch.setattr(hub, "list_files", lambda source, revision: dict.fromkeys(names, 1))
    monkeypatch.setattr(hub, "fetch_file", lambda source, name, revision: Path(snapshot, name))
    assert find_files("org/model").missing_files() == {"tokenizer.json": 1}


@pytest.mark.parametrize("kind", [HfHubHTTPError, GatedRepoError])
def test_a_refusal_is_given_in_the_hubs_own_words(kind):
    response = httpx.Response(403, request=httpx.Request("GET", "http://localhost"))
    said = hub.explain("org/model", kind("403", response=response, server_message="Your request awaits a review."))
    assert '"Your request awaits a review."' in said and "spelling" not in said and "log in" not in said
