"""Functions and modifiers that a notebook defines, as the source that a study stores."""

import functools

import numpy as np
import pytest
import torch
from quantstudy.config.loader import check_study
from quantstudy.errors import BadInputError
from quantstudy.schemes.own_code import data_fingerprint
from quantstudy.schemes.recipes import recipe


def entry_of(function):
    return check_study({"model": "any", "schemes": [{"function": function, "bits": 4}]}).schemes[0]


def defined_again(function):
    entry = entry_of(function)
    namespace = {}
    exec(entry.code["your_code.py"], namespace)
    return namespace[entry.function.partition(":")[2]]


def scaled_by(factor):
    levels = torch.tensor([0.1, float("inf")], dtype=torch.bfloat16)
    settings = {"offsets": np.arange(2), "dtype": torch.float64}

    def shifted(weight, times=factor):
        return weight * times + int(settings["offsets"].sum())

    @torch.no_grad()
    def method(weight, layer, *, extra=0):
        return (shifted(weight) + levels.min() + extra).to(settings["dtype"])

    return method


def test_a_function_comes_with_its_helpers_its_constants_and_its_arguments():
    weight = torch.arange(4.0)
    for function in (scaled_by(3), functools.partial(scaled_by(2), extra=5)):
        result = defined_again(function)(weight, None)
        assert result.equal(function(weight, None))
        assert result.dtype == torch.float64


def test_the_source_changes_with_a_value_that_the_function_reads_and_not_otherwise():
    assert entry_of(scaled_by(2)).code == entry_of(scaled_by(2)).code
    assert entry_of(scaled_by(2)).code != entry_of(scaled_by(3)).code


@pytest.mark.parametrize(
    ("source", "settings", "is_watched"),
    [
        ('torch.load("scales/q [1].pt")', {}, True),
        ('torch.load(f"scales/{layer.name}.pt")', {}, True),
        ('torch.load(Path("scales") / layer.name)', {}, True),
        ('torch.load(os.environ["SCALES"])', {}, True),
        ('float(os.getenv("ALPHA", 1))', {}, True),
        ("torch.load(self.file)", {"file": "scales/q [1].pt"}, True),
        (f'layer.name.split("."), f"{{a}}/{{b}}", "", "*", "~nobody-here", "\\0", "{"long " * 999}"', {}, False),
    ],
)
def test_the_files_and_variables_that_a_method_names_are_watched(tmp_path, monkeypatch, source, settings, is_watched):
    def fingerprint_with(content):
        (tmp_path / "scales/q [1].pt").write_text(content)
        monkeypatch.setenv("ALPHA", content)
        return data_fingerprint({"mine.py": source}, recipe(**{"mine:Mine": settings}))

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SCALES", "scales/q [1].pt")
    (tmp_path / "scales").mkdir()
    assert (fingerprint_with("a") != fingerprint_with("b")) == is_watched


def test_what_cannot_be_stored_is_refused_by_name():
    generator = torch.Generator()

    def noisy(weight, layer):
        return weight + torch.rand(1, generator=generator)

    with pytest.raises(BadInputError, match="`generator`, a Generator"):
        entry_of(noisy)
    with pytest.raises(BadInputError, match="with `def`"):
        entry_of(lambda weight, layer: weight)
    with pytest.raises(BadInputError, match="needs `bits`"):
        check_study({"model": "any", "schemes": [{"function": "mine:rounding"}]})
