import json
from collections import Counter

import pytest
from helpers import configs, logs
from quantstudy.config.study import Calibration
from quantstudy.data.builtin import (
    calibration_conversations,
    calibration_paragraphs,
    evaluation_paragraphs,
    held_out_text,
    last_word_items,
    perplexity_paragraphs,
)
from quantstudy.data.calibration import calibration_samples, count_shared
from quantstudy.data.documents import plain_text
from quantstudy.data.log import CALIBRATION
from quantstudy.errors import BadInputError
from quantstudy.planning.describing import describe_plan


class Words:
    chat_template = "any"
    bos_token_id = None
    eos_token_id = "</s>"

    def encode(self, text, add_special_tokens=True):
        return [self.bos_token_id] * bool(add_special_tokens and self.bos_token_id) + text.split()

    def apply_chat_template(self, turns, **_):
        return " ".join(turn["content"] for turn in turns)


def words_of(source, samples=2, **options):
    drawn = calibration_samples(Calibration(source=str(source), samples=samples, length=2, **options), Words(), seed=0)
    return sorted(word for sample in drawn for word in sample)


def test_built_in_calibration_text_is_apart_from_the_tasks():
    calibration = " ".join(calibration_paragraphs())
    assert min(len(evaluation_paragraphs()), len(last_word_items())) > 200
    assert len(calibration.split()) > 20_000
    for words in (paragraph.split() for paragraph in perplexity_paragraphs()):
        assert not any(
            f" {' '.join(words[start : start + 10])} " in calibration for start in range(0, len(words) - 9, 5)
        )


def test_the_conversations_and_the_held_out_text_are_apart_from_each_other_and_the_tasks():
    conversations = list(map(plain_text, calibration_conversations()))
    assert count_shared([*conversations, held_out_text()], perplexity_paragraphs()) == 0
    assert count_shared(conversations, [held_out_text()]) == 0
    assert count_shared(calibration_paragraphs(), [held_out_text()]) == 1


@pytest.mark.parametrize("template", ["any", None])
def test_built_in_calibration_is_conversations_in_the_models_own_format(template):
    tokenizer = Words()
    tokenizer.chat_template = template
    tokenizer.apply_chat_template = lambda turns, **_: " ".join(f"<{turn['role']}> {turn['content']}" for turn in turns)
    words = [
        word
        for sample in calibration_samples(Calibration(source="builtin", samples=16), tokenizer, seed=0)
        for word in sample
    ]
    assert (words.count("<assistant>") > 50) == bool(template)
    assert count_shared([" ".join(words)], calibration_paragraphs()) == 0


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\ufeffa b\r\n\r\nc d"),
        ("a.jsonl", '{"text": "a b"}\n\n{"Text": "c d", "id": 2}\n'),
        ("a.json", json.dumps([{"text": "a b"}, "c d"], indent=2)),
        ("a.jsonl", json.dumps({"messages": [{"content": "a b"}, {"content": "c d"}]})),
    ],
)
def test_a_local_file_is_read(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert words_of(tmp_path / name) == list("abcd")


def test_a_data_set_is_streamed_once_and_then_works_offline(monkeypatch):
    import datasets

    rows = datasets.Dataset.from_dict({"body": ["a b", "c d"]}).to_iterable_dataset()
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: rows)
    assert words_of("org/set", column="body") == list("abcd")
    monkeypatch.setattr(datasets, "load_dataset", None)
    assert words_of("org/set", column="body") == list("abcd")


def test_a_data_set_in_a_folder_is_read_again_when_it_changes(tmp_path):
    for letters in ("abcd", "wxyz"):
        (tmp_path / "train.jsonl").write_text('{{"body": "{} {}"}}\n{{"body": "{} {}"}}\n'.format(*letters))
        assert words_of(tmp_path, column="body") == list(letters)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"text": "a"}\n{"text": }\n', "line 2: this is not valid JSON"),
        ('"a"\n{"body": "b"}', "line 2: .*one of: body"),
        ("", "no text"),
        ('"a b c"', "has 3 tokens"),
    ],
)
def test_a_bad_file_names_its_cause(tmp_path, content, message):
    (tmp_path / "a.jsonl").write_text(content)
    with pytest.raises(BadInputError, match=message):
        words_of(tmp_path / "a.jsonl")


@pytest.mark.parametrize(("add_bos", "begins"), [(None, True), (True, True), (False, False)])
def test_each_sample_begins_as_a_prompt_does(add_bos, begins):
    tokenizer = Words()
    tokenizer.bos_token_id = "<s>"
    samples = calibration_samples(Calibration(source="builtin", samples=8, length=16), tokenizer, 0, add_bos)
    assert {(sample[0] == "<s>", len(sample)) for sample in samples} == {(begins, 16)}


def write_numbers(prompts, most_tokens):
    return [[f"written-{place}-{number}" for number in range(most_tokens)] for place in range(len(prompts))]


def test_the_model_writes_what_the_built_in_text_lacks():
    large = Calibration(source="builtin", samples=256)
    samples = calibration_samples(large, Words(), 0, write=write_numbers)
    assert (len(samples), set(map(len, samples))) == (256, {512})
    built_in = calibration_samples(large, Words(), 0)
    assert samples[: len(built_in)] == built_in
    assert sum(word.startswith("written") for word in samples[-1]) > 400


def test_a_logs_requests_get_the_models_answers_and_are_mixed_with_other_text(tmp_path):
    asked = [" ".join(f"asked-{row}-{word}" for word in range(20)) for row in range(100)]
    rows = [{"messages": [{"role": "user", "content": text}], "response": "logged " * 20} for text in asked]
    log = Calibration(source=logs.write(tmp_path / CALIBRATION, rows), samples=8, length=128)
    words = [word for sample in calibration_samples(log, Words(), 0, write=write_numbers) for word in sample]
    kinds = Counter(word.partition("-")[0] for word in words)
    assert (kinds["logged"], kinds["asked"] + kinds["written"]) == (0, 0.75 * len(words))
    assert kinds["written"] > kinds["asked"] > 0


def test_a_plan_that_calibrates_on_a_folder_can_be_printed(tmp_path):
    (tmp_path / "text").mkdir()
    (tmp_path / "text/train.jsonl").write_text('{"text": "Some words."}\n')
    model = configs.write_config(tmp_path / "model", configs.LLAMA_8B)
    plan = configs.plan_for(model, "H100", schemes=["gptq"], calibration=str(tmp_path / "text"))
    assert "Calibration: 32 samples of 512 tokens" in describe_plan(plan)
