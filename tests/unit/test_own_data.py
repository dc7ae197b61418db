import pytest
from quantstudy.accuracy.own_data import judge
from quantstudy.data.documents import read_passages
from quantstudy.data.questions import read_questions
from quantstudy.errors import BadInputError

CLEAN = [("One, two?", ["3"]), ("Café?", ["yes"])]


def read(tmp_path, name, content, **columns):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_questions(tmp_path / name, **columns)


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
    assert read(tmp_path, "a.csv", "Q 1,A\nx,y", question="q_1", answer="a") == [("x", ["y"])]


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


def test_a_text_becomes_passages_and_loses_no_word(tmp_path):
    text = " ".join(f"This is sentence {number}." for number in range(500))
    (tmp_path / "a.txt").write_text(text)
    passages = read_passages(tmp_path / "a.txt")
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
    ],
)
def test_an_answer_counts_by_whole_words(reply, answer, scores):
    assert tuple(judge(reply, [answer]).values()) == scores
