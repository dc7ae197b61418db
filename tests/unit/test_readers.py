"""Files as people keep them give the clean file's result, and those past a limit are refused."""

import gzip
import json
from collections import Counter
from datetime import datetime

import openpyxl
import pyarrow as pa
import pytest
from helpers.configs import SMOL_135M, plan_for, write_config
from pyarrow import parquet
from quantstudy.accuracy.task_configs import judge, task_config
from quantstudy.config.loader import check_study
from quantstudy.config.tasks import Task
from quantstudy.data import tables
from quantstudy.data.documents import read_prompts
from quantstudy.data.questions import read_quiz
from quantstudy.data.traces import mean_rate, read_trace
from quantstudy.errors import BadInputError

LOG = "".join(json.dumps({"prompt": f"Où est le {number}?"}, ensure_ascii=False) + "\n" for number in range(5)).encode()


def written(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


@pytest.mark.parametrize(
    ("value", "form", "text"),
    [
        (7, "General", "7"),
        (7, "0", "7"),
        (0.15, "0%", None),
        (2134, "00000", None),
        (datetime(2026, 3, 1), "d mmm", None),
    ],
)
def test_a_cell_is_read_as_its_sheet_shows_it_or_refused(tmp_path, value, form, text):
    workbook = openpyxl.Workbook()
    workbook.active.append(["question", "answer"])
    workbook.active.append(["What?", value])
    workbook.active["B2"].number_format = form
    workbook.save(tmp_path / "a.xlsx")
    if text:
        assert read_quiz(tmp_path / "a.xlsx").items[0].answers == [text]
    else:
        with pytest.raises(BadInputError, match=r"B2 has the format .* Save the sheet as CSV"):
            read_quiz(tmp_path / "a.xlsx")


def rows_of(path, damaged=None):
    return list(tables.TableFile(path, bool, "", damaged).rows())


@pytest.mark.parametrize(("answers", "rights"), [([0, 2], [0, 2]), ([3, 1], [2, 0]), ([1, 2], None)])
def test_places_in_a_list_count_from_where_the_file_shows_or_are_asked_for(tmp_path, answers, rights):
    rows = [{"question": "Which?", "options": ["oak", "tin", "fig"], "answer": answer} for answer in answers]
    path = written(tmp_path, "a.json", json.dumps(rows))
    if rights:
        assert [question.right for question in read_quiz(path).items] == rights
    else:
        with pytest.raises(BadInputError, match="from 0 or counted from 1"):
            read_quiz(path)


@pytest.mark.parametrize(
    ("column", "times"),
    [("timestamp", [1767225600 * unit + step * unit // 2 for step in range(3)]) for unit in (10**3, 10**6, 10**9)]
    + [
        ("timestamp_ms", [0, 500, 1000]),
        ("time (s)", [0, 0.5, 1]),
        ("Arrival time [ms]", [0, 500, 1000]),
        ("ts_us", [0, 500_000, 10**6]),
        ("date", ["2026/03/01 10:00:00", "2026/03/01 10:00:00.5", "2026/03/01 10:00:01"]),
    ],
)
def test_a_trace_has_its_pace_in_any_unit(tmp_path, column, times):
    rows = "".join(f"{time},1500,50.00\n" for time in times)
    requests = read_trace(written(tmp_path, "a.csv", f"{column},input_length,output_length\n{rows}")).items
    assert (mean_rate(requests), requests[0][:2]) == (pytest.approx(2), (1500, 50))


@pytest.mark.parametrize(
    ("rows", "message"),
    [("0,5,5\n2,5,5", "seconds, milliseconds"), ("0,1.500,5", "no count of tokens"), ('0,"1,500",5', "digits alone")],
)
def test_a_trace_that_can_be_read_in_two_ways_is_refused(tmp_path, rows, message):
    with pytest.raises(BadInputError, match=message):
        read_trace(written(tmp_path, "a.csv", f"timestamp,input_length,output_length\n{rows}"))


def test_a_long_trace_is_read_to_its_end(tmp_path):
    rows = "".join(f"{second},5,5\n" for second in range(200_001))
    assert read_trace(written(tmp_path, "a.csv", f"seconds,isl,osl\n{rows}")).items[-1].seconds == 200_000


def test_a_limit_on_the_answer_is_read_or_refused(tmp_path):
    prompts = read_prompts(written(tmp_path, "a.csv", "prompt,max_tokens\nA,500.0\nB,\n")).items
    assert [prompt.max_tokens for prompt in prompts] == [500, None]
    with pytest.raises(BadInputError, match="line 2: `max tokens` is `many`"):
        read_prompts(written(tmp_path, "b.csv", "prompt,max_tokens\nA,many\n"))


@pytest.mark.parametrize("last", ["Total,500", "```"])
def test_a_tables_footer_is_no_prompt(tmp_path, last):
    contents = read_prompts(written(tmp_path, "a.csv", f"prompt,max_tokens\nTotal,500\n{last}\n"))
    assert (len(contents.items), "line 3, the last, is no item" in contents.describe()) == (1, True)


def test_a_role_counts_in_any_letter_case(tmp_path):
    turns = [{"role": " User", "content": "Hi"}, {"role": "Assistant", "content": "Hello"}]
    (prompt,) = read_prompts(written(tmp_path, "a.jsonl", json.dumps({"messages": turns}))).items
    assert prompt[:2] == ([{"role": "user", "content": "Hi"}], "Hello")


def test_a_compressed_log_is_read_or_called_compressed(tmp_path):
    clean = read_prompts(written(tmp_path, "a.jsonl", LOG)).items
    assert read_prompts(written(tmp_path, "a.jsonl.gz", gzip.compress(LOG))).items == clean
    assert Task.model_validate("logs/a.jsonl.gz").name == "a"
    with pytest.raises(BadInputError, match="is compressed"):
        read_prompts(written(tmp_path, "b.jsonl", gzip.compress(LOG)))


@pytest.mark.parametrize("kept", range(1, 26))
def test_a_log_that_is_cut_anywhere_in_its_last_line_gives_the_whole_ones(tmp_path, kept):
    contents = read_prompts(written(tmp_path, "a.jsonl", LOG + LOG[:kept]))
    assert (len(contents.items), "line 6, the last, is cut off" in contents.describe()) == (5, True)


@pytest.mark.parametrize("name", ["a.ndjson", "a.jsonlines", "a.json"])
def test_jsonl_is_read_under_its_other_names(tmp_path, name):
    assert read_prompts(written(tmp_path, name, LOG)).items == read_prompts(written(tmp_path, "b.jsonl", LOG)).items


ROWS = [{"prompt": "A [b]", "tags": [1]}, {"prompt": "C"}]


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(ROWS),
        json.dumps(ROWS, indent=2),
        "".join(f"\ufeff{json.dumps(row)}\r\n" for row in ROWS),
    ],
)
def test_json_gives_its_rows_in_any_layout(tmp_path, text):
    assert [row.fields for row in rows_of(written(tmp_path, "a.jsonl", text))] == ROWS


@pytest.mark.parametrize(
    "text", ['{"a": 1}\n\n{"a": secret}\n', '{"a": 1}\n\n{"a": "secret",}', '[\n{"a": 1},\n{"a": secret}\n]']
)
def test_a_fault_in_json_is_named_by_its_line_and_not_quoted(tmp_path, text):
    with pytest.raises(BadInputError, match=r"line 3: this is not valid JSON|not valid JSON.* at line 3") as refusal:
        rows_of(written(tmp_path, "a.json", text))
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize("first", [b'ole": "user"}]}', b'{"prompt": "A",', b"[INFO] Started"])
def test_a_logs_damaged_first_line_is_counted(tmp_path, first):
    damaged = Counter()
    values = rows_of(written(tmp_path, "a.log", first + b"\n" + LOG), damaged)
    assert (len(values), values[0].place[-6:], damaged.total()) == (5, "line 2", 1)


@pytest.mark.parametrize(
    ("reply", "scores"),
    [
        ('{\n "late": 2.0,\n "order": "A1"\n}', (1, 1)),
        ('```json\n{"order": "A1", "late": 2}\n```', (1, 1)),
        ('It is {"order": "A1", "late": 2}.', (1, 0)),
        ("order A1 late 2", (0, 0)),
        ('{"order": "A1", "late": "2"}', (0, 0)),
    ],
)
def test_json_is_compared_as_json(reply, scores):
    assert tuple(judge(reply, ['{"order": "A1", "late": 2}']).values()) == scores


def test_a_reply_has_room_for_the_longest_right_answer(tmp_path):
    task = Task(file=str(written(tmp_path, "a.csv", f"question,answer\nWhy?,so\nHow?,{'word ' * 100}")))
    assert task_config(task, str.split)["generation_kwargs"]["max_gen_toks"] == 200


def _expanding_parquet(path):
    column = pa.DictionaryArray.from_arrays(pa.array([0] * 300), pa.array(["word " * 10**5]))
    parquet.write_table(pa.table({"prompt": column}), path, compression="zstd", store_schema=False)


def _large_workbook(path):
    workbook = openpyxl.Workbook()
    for row in ["prompt", *(f"{number} {'word ' * 6000}" for number in range(50))]:
        workbook.active.append([row])
    workbook.save(path)


@pytest.mark.parametrize(
    ("name", "write", "limit"),
    [
        ("a.jsonl", lambda path: path.write_text('{"prompt": ' + "[" * 10**5 + "]" * 10**5 + "}"), "recursion limit"),
        ("b.jsonl", lambda path: path.write_text('{"prompt": ' + "[" * 300 + "]" * 300 + "}"), "recursion limit"),
        ("a.json", lambda path: path.write_text("[" * 2 * 10**6), "recursion limit"),
        ("b.json", lambda path: path.write_text(json.dumps(["word " * 10**6])), "larger than 3,000,000 bytes"),
        ("c.jsonl", lambda path: path.write_text(json.dumps({"prompt": "word " * 10**6})), "longer than 1 MB"),
        ("a.csv", lambda path: path.write_text("prompt\n" + "word " * 10**6), "longer than 1 MB"),
        ("b.csv", lambda path: path.write_text("messages\n[{" + "[" * 10**5), "not valid JSON"),
        ("a.csv.gz", lambda path: path.write_bytes(gzip.compress(b"\n" * 2 * 10**7)), "10,000,000 rows"),
        ("a.parquet", _expanding_parquet, "once unpacked"),
        ("a.xlsx", _large_workbook, "1 MB once unpacked"),
    ],
)
def test_a_file_past_a_limit_is_refused_by_name(tmp_path, monkeypatch, name, write, limit):
    for constant, megabytes in {"MOST_ROW_BYTES": 1, "MOST_SHEET_BYTES": 1, "MOST_JSON_BYTES": 3}.items():
        monkeypatch.setattr(tables, constant, megabytes * 10**6)
    write(tmp_path / name)
    with pytest.raises(BadInputError, match=f"{name}.*{limit}"):
        read_prompts(tmp_path / name)


@pytest.mark.parametrize(
    "given",
    [
        {"rounds": 10**400},
        {"calibration": {"samples": 10**400}},
        {"engine_args": {"max_num_seqs": 10**400}},
        {"tensor_parallel": [10**9]},
        {"workloads": [{"name": "a", "rate": 1e308}]},
        {"workloads": [{"name": "a", "rate": 1e-308}]},
        {"workloads": [{"name": "a", "input_tokens": 2000, "prefix_tokens": 1000, "prefixes": 10**12}]},
        {"workloads": [{"name": "a", "input_tokens": 10**6, "requests": 10**5}]},
    ],
    ids=range(8),
)
def test_a_huge_number_is_refused_with_its_limit(given):
    with pytest.raises(BadInputError, match=rf"`{next(iter(given))}.*(the limit is|the least is|at most) \d"):
        check_study({"model": "m"} | given)


def test_a_models_config_has_limits_too(tmp_path):
    write_config(tmp_path, SMOL_135M)
    (tmp_path / "config.json").write_text("[" * 10**5)
    with pytest.raises(BadInputError, match="recursion limit"):
        plan_for(str(tmp_path))
