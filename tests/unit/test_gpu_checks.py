"""The checks that need no NVML run on the processor too, with the same code."""

import dataclasses

import pytest
import torch
from helpers.configs import cpu
from quantstudy import gpu_checks
from quantstudy.schemes.catalogue import CATALOGUE

CPU = torch.device("cpu")


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_without_a_gpu_every_check_is_skipped_with_the_reason():
    outcomes = list(gpu_checks.run_checks())
    assert {"survey", "energy", "bandwidth", "KL sketch", "int4wo (compiled)"} < {outcome.check for outcome in outcomes}
    assert all(outcome.status == "skipped" and "GPU" in outcome.detail for outcome in outcomes)


@pytest.mark.parametrize("name", ["int8wo", "int4wo", "int8dq"])
def test_a_recipe_passes_on_one_layer(name):
    assert "off by at most" in gpu_checks.check_recipe(CATALOGUE[name], "eager", cpu(), CPU)


def test_a_recipe_that_loses_more_than_its_bits_explain_fails():
    with pytest.raises(ValueError, match="off by at most"):
        gpu_checks.check_recipe(dataclasses.replace(CATALOGUE["int4wo"], bits=8), "eager", cpu(), CPU)


def test_the_sketch_passes():
    assert "nats" in gpu_checks.check_sketch(CPU)
