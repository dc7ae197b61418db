import json

import pandas as pd
import pytest
from quantstudy.accuracy.task_configs import judge, read_task
from quantstudy.config.tasks import Task
from quantstudy.data import tables
from quantstudy.data.documents import count_words, cut_into_passages, read_prompts
from quantstudy.data.questions import read_quiz
from quantstudy.data.requests import Prompt
from quantstudy.errors import BadInputError

CLEAN = [("One, two?", ["3"]), ("Café?", ["yes"])]


def read(tmp_path, name, content, *columns):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_quiz(tmp_path / name, *columns).items


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'question,answer\n"One, two?",3\nCafé?,yes\n'),
        ("a.csv", "\ufeffMy quiz;\r\n\r\n Answer ;QUESTION;\r\n3;One, two?;\r\n;;\r\nyes ;Cafe\u0301?;"),
        ("a.tsv", "question\tanswer\nOne, two?\t3\nCafé?\tyes".encode("utf-16")),
        ("a.jsonl", '{"Question": "One, two?", "answer": 3.0}\n\n{"prompt": "Café?", "answers": ["yes"]}'),
    ],
)
def test_questions_are_read_as_people_save_them(tmp_path, name, content):
    assert read(tmp_path, name, content) == CLEAN


def test_a_very_long_cell_is_read(tmp_path):
    assert read(tmp_path, "a.tsv", f"question\tanswer\n{'x' * 150_000}\ty") == [("x" * 150_000, ["y"])]


def test_columns_can_be_named(tmp_path):
    assert read(tmp_path, "a.csv", "Q 1,A\nx,y", "q_1", "a") == [("x", ["y"])]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "question,answer\nOne, two?,3", "line 2: more cells"),
        ("a.csv", "question,answer\na,b\nc,", "line 3: `answer` is empty"),
        ("a.csv", 'question,answer\na,"b\nc,d\n', "not valid CSV"),
        ("a.csv", "q,a\nx,y", "no header"),
        ("a.csv", "question,answer\n", "no questions"),
        ("a.jsonl", '{"question": "a"}', "line 1: there is no `answer`"),
    ],
)
def test_a_bad_file_names_its_line(tmp_path, name, content, message):
    with pytest.raises(BadInputError, match=message):
        read(tmp_path, name, content)


def test_a_text_becomes_passages_and_loses_no_word():
    text = " ".join(f"This is sentence {number}." for number in range(500))
    passages = cut_into_passages(text)
    assert (len(passages), " ".join(passages)) == (6, text)


@pytest.mark.parametrize(
    ("reply", "answer", "scores"),
    [
        (" Paris.\nOr Rome", "paris", (1, 1)),
        ("It is 1,000 km", "1000", (1, 0)),
        ("42", "4", (0, 0)),
        ("-4", "4", (0, 0)),
        ("4.5", "4", (0, 0)),
        ("Rome\nParis", "Paris", (0, 0)),
        ("C#", "C++", (0, 0)),
        ("It is C++.", "c++", (1, 0)),
        ("B+", "B-", (0, 0)),
        ("y > 2", "y < 2", (0, 0)),
        ("\u22127", "7", (0, 0)),
        ("\u22127", "-7", (1, 1)),
        ("3/4", "4", (0, 0)),
        ("2.50", "2.5", (1, 1)),
        ("10.0", "10", (1, 1)),
        ("100", "1", (0, 0)),
        ("结果是-5", "5", (0, 0)),
        ("3.5kg", "3", (0, 0)),
        ("3.5kg", "3.5 kg", (1, 1)),
        (".5", "0.5", (1, 1)),
        ("x != 5", "x = 5", (0, 0)),
        ("a * b", "a / b", (0, 0)),
        ("कल", "काल", (0, 0)),
        ("首都は東京です。", "東京", (1, 0)),
        ("共有12个", "12", (1, 0)),
        ("red\nblue\ngreen", "red\nblue", (1, 1)),
        ("C) a planet", "A", (0, 0)),
        ("The answer is C.", "C", (1, 0)),
        ("A well-known poet", "well known", (1, 0)),
    ],
)
def test_an_answer_counts_by_whole_words(reply, answer, scores):
    assert tuple(judge(reply, [answer]).values()) == scores


def task_of(tmp_path, name, rows):
    path = tmp_path / name
    writers = {
        ".csv": lambda frame: frame.to_csv(path),
        ".jsonl": lambda frame: frame.to_json(path, orient="records", lines=True),
        ".parquet": lambda frame: frame.to_parquet(path),
        ".xlsx": lambda frame: frame.to_excel(path, startrow=2),
    }
    writers[path.suffix](pd.DataFrame(rows))
    return read_task(Task(name="own", file=str(path)))


PLANETS = {"question": "Which is largest?", "choices": ["Mars", "Jupiter", "Venus"], "right": 1}


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet", ".xlsx"])
@pytest.mark.parametrize(
    ("row", "item"),
    [
        ({"instruction": "Negate", "input": "up", "output": "down"}, {"question": "Negate\n\nup", "answers": ["down"]}),
        (
            {"question": "Who?", "context": "Ann ran.", "answer": "Ann"},
            {"question": "Ann ran.\n\nWho?", "answers": ["Ann"]},
        ),
        ({"question": "2 x 3?", "answer": "2*3=6\n#### 6"}, {"question": "2 x 3?", "answers": ["6"]}),
        ({"question": "Colour?", "answers": ["red", "rosy"]}, {"question": "Colour?", "answers": ["red", "rosy"]}),
        (
            {"question": "Which is largest?", "A": "Mars", "B": "Jupiter", "C": "Venus", "D": None, "answer": "b"},
            PLANETS,
        ),
        ({"question": "Which is largest?", "choices": PLANETS["choices"], "answer": 0}, PLANETS | {"right": 0}),
        (
            {
                "question": "Which is largest?",
                "option1": "Mars",
                "option2": "Jupiter",
                "option3": "Venus",
                "answer": "B",
            },
            PLANETS,
        ),
        ({"question": "Which is largest?", "options": PLANETS["choices"], "answer": "jupiter"}, PLANETS),
        ({"text": "Some prose."}, {"text": "Some prose."}),
    ],
)
def test_every_kind_of_table_gives_the_same_items(tmp_path, suffix, row, item):
    assert task_of(tmp_path, f"a{suffix}", [row]).items == [item]


def test_numbered_answers_that_could_count_from_0_or_1_are_refused(tmp_path):
    row = {"question": "Which?", "A": "x", "B": "y", "C": "z", "answer": 2}
    with pytest.raises(BadInputError, match="counted from 0 or counted from 1"):
        task_of(tmp_path, "a.csv", [row])
    assert [item["right"] for item in task_of(tmp_path, "b.csv", [row, row | {"answer": 3}]).items] == [1, 2]


HELLO = [{"role": "user", "content": "Hello"}]


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"messages": [*HELLO, {"role": "assistant", "content": "Hi"}]}, (HELLO, "Hi", None)),
        ({"conversations": [{"from": "human", "value": "Hello"}, {"from": "gpt", "value": "Hi"}]}, (HELLO, "Hi", None)),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]}, (HELLO, None, None)),
        ({"url": "/v1/chat/completions", "body": {"messages": HELLO, "max_tokens": 9}}, (HELLO, None, 9)),
        ({"instruction": "Hello", "input": "", "output": "Hi"}, (HELLO, "Hi", None)),
        (HELLO, (HELLO, None, None)),
    ],
)
def test_a_chat_log_gives_prompts_that_end_with_the_users_turn(tmp_path, row, prompt):
    (tmp_path / "a.jsonl").write_text(f"{json.dumps(row)}\n" * 2)
    assert read_prompts(tmp_path / "a.jsonl").items == [Prompt(*prompt)] * 2


def test_the_plan_says_what_it_read_and_what_it_left(tmp_path):
    said = task_of(tmp_path, "a.csv", [{"id": 7, "question": "Why?", "answer": "So"}]).describe()
    assert said.startswith("1 question; from `question`, `answer`; not used: `id`. The first: ")


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_a_huge_file_is_sampled_from_end_to_end(tmp_path, monkeypatch, name):
    monkeypatch.setattr(tables, "MOST_BYTES", 10_000)
    read = task_of(tmp_path, name, [{"question": f"Is it {number}?", "answer": number} for number in range(5000)])
    numbers = [int(item["answers"][0]) for item in read.items]
    assert len(numbers) == pytest.approx(5000 * read.share, rel=0.2)
    assert numbers[0] < 100 < 4900 < numbers[-1]


def test_a_text_without_spaces_has_many_words_and_passages():
    passages = cut_into_passages("今天天气很好。" * 1000)
    assert (len(passages), sum(map(count_words, passages))) == (4, 7000)


@pytest.mark.parametrize("name", ["a.csv", "a.xlsx"])
@pytest.mark.parametrize(("choices", "answer"), [([2, 3, 4], 3), (["C", "Go", "Rust"], "C")])
def test_an_answer_that_names_two_choices_is_refused(tmp_path, name, choices, answer):
    with pytest.raises(BadInputError, match="their text"):
        task_of(tmp_path, name, [dict(zip("ABC", choices, strict=True)) | {"question": "Which?", "answer": answer}])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_huge_file_from_windows_is_read(tmp_path, monkeypatch, encoding):
    monkeypatch.setattr(tables, "MOST_BYTES", 1000)
    (tmp_path / "a.json").write_text(
        json.dumps([{"question": "Café?", "answer": 1}] * 200, ensure_ascii=False), encoding
    )
    assert read_quiz(tmp_path / "a.json").items[0] == ("Café?", ["1"])


def test_neither_a_cell_that_says_text_nor_a_conversations_number_misleads(tmp_path):
    assert task_of(tmp_path, "a.csv", [{"question": "Which type?", "answer": "TEXT"}] * 2).kind == "question"
    (tmp_path / "b.jsonl").write_text(json.dumps({"text": None, "conversation": 17, "prompt": "Hello"}))
    assert read_prompts(tmp_path / "b.jsonl").items[0].document == "Hello"
