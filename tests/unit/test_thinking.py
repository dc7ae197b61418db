"""Reasoning models: what is asked of them, what is judged, and what is reported."""

from types import SimpleNamespace

import pytest
from helpers import configs
from quantstudy.accuracy.answers import Answers
from quantstudy.accuracy.served_model import ScoringSettings, ServedModel
from quantstudy.analysis.accuracy import Pair
from quantstudy.analysis.metrics import task_figures
from quantstudy.runs.records import TaskScore
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

QUESTION = "{{ messages[0].content }} assistant: "
SWITCHED = QUESTION + "{% if enable_thinking is false %}<think></think>{% endif %}"
ALWAYS = QUESTION + "<think>{# until </think> #}"
REPLY = "<think>\nIs it Lyon?\n\nNo.\n</think>\n\nParis\n\nAnything else?"


class Writer:
    """Completes every prompt with one reply, up to a stop word or the most words."""

    def __init__(self, reply):
        self.reply = reply

    def complete(self, max_tokens, stop, **_):
        word = next((word for word in stop if word in self.reply), None)
        words = (self.reply.partition(word)[0] if word else self.reply).split(" ")
        reason = "length" if len(words) > max_tokens else "stop"
        choice = {"text": " ".join(words[:max_tokens]), "finish_reason": reason, "stop_reason": word}
        return {"choices": [choice], "usage": {"completion_tokens": min(len(words), max_tokens)}}


def served(folder, template, reply="", generates=True, **settings):
    words = Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template)
    common = ScoringSettings(
        tokenizer, context_length=99, add_bos=False, concurrency=1, seed=0, divergence_tokens=0, **settings
    )
    return ServedModel(Writer(reply), common, None, Answers(folder), None, generates)


def ask(model, most_tokens):
    prompt = model.apply_chat_template([{"role": "user", "content": "Which city?"}])
    request = SimpleNamespace(
        args=(prompt, {"until": ["\n\n"], "max_gen_toks": most_tokens}), task_name="quiz", doc_id=0
    )
    (text,) = model.generate_until([request])
    tally = model.tallies["quiz"]
    return text, tally.thinking_tokens[0], tally.cut_off_answers


@pytest.mark.parametrize(
    ("template", "reply", "most_tokens", "thinking_tokens", "expected"),
    [
        (SWITCHED, REPLY, 4, 50, ("Paris", 4, 0)),
        (SWITCHED, "a b c d", 2, 50, ("? ?", 0, 1)),
        (ALWAYS, REPLY.removeprefix("<think>"), 4, 50, ("Paris", 4, 0)),
        (QUESTION, REPLY, 50, 0, ("Paris", 4, 0)),  # its template gave no sign of thinking
        (SWITCHED, "<think> Paris or Lyon or Nice", 1, 2, ("", 2, 1)),
        (QUESTION, "Paris\n\nAnything else?", 5, 0, ("Paris", 0, 0)),
    ],
)
def test_only_what_follows_the_thinking_is_the_answer(
    tmp_path, template, reply, most_tokens, thinking_tokens, expected
):
    assert ask(served(tmp_path, template, reply, thinking_tokens=thinking_tokens), most_tokens) == expected


@pytest.mark.parametrize(
    ("template", "settings", "is_closed"),
    [
        (SWITCHED, {}, False),
        (SWITCHED, {"chat_template_kwargs": {"enable_thinking": False}}, True),
        (SWITCHED, {"generates": False}, True),
        (ALWAYS, {"generates": False}, True),
    ],
)
def test_thinking_is_off_on_request_and_where_a_choice_is_scored(tmp_path, template, settings, is_closed):
    prompt = served(tmp_path, template, **settings).apply_chat_template([{"role": "user", "content": "Which?"}])
    assert prompt.rstrip().endswith("</think>") == is_closed


def test_the_servers_have_room_to_think_unless_it_is_off(tmp_path):
    folder = configs.write_config(tmp_path, configs.QWEN_06B)
    (tmp_path / "chat_template.jinja").write_text(SWITCHED)
    thinking, silent = (
        configs.plan_for(folder, schemes=[], tasks="gsm8k", chat_template=True, chat_template_kwargs=given)
        for given in ({}, {"enable_thinking": "false"})
    )
    commands = [plan.variants[0].command.words for plan in (thinking, silent)]
    assert [command[command.index("--max-model-len") + 1] for command in commands] == ["12288", "4097"]
    assert thinking.cache_keys.tasks != silent.cache_keys.tasks
    assert "enable_thinking" in configs.deployed(silent.variants[0])


def test_longer_thinking_is_a_paired_ratio():
    def score(tokens):
        common = {"task": "quiz", "entry": "quiz", "metrics": [], "num_fewshot": 0, "chat_template": True}
        return TaskScore(items=list("abcd"), thinking_tokens=tokens, **common)

    ours = score([130, 1310, 260, 640])
    figures = {name: interval for name, interval, *_ in task_figures(ours, Pair(ours, score([100, 1000, 200, 500])))}
    assert figures["thinking_ratio"].value == pytest.approx(1.3)
    assert 1.2 < figures["thinking_ratio"].low < figures["thinking_ratio"].high < 1.4
