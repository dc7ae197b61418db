"""How a plan's time and memory grow with the files that it reads, and how soon it refuses one past a limit."""

import gzip
import json
import subprocess
import sys
import time
import zipfile

import openpyxl
import pyarrow as pa
from common import options
from helpers import configs, studies
from pyarrow import parquet

# From a small process, as a child's peak memory starts at its parent's.
CAPPED = """
import resource, subprocess, sys
resource.setrlimit(resource.RLIMIT_AS, (4 * 10**9, 4 * 10**9))
print(subprocess.call(sys.argv[1:]), resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""

chosen = options(__doc__, rows=100_000)
folder = chosen.folder
model = configs.write_config(folder / "model", configs.LLAMA_8B)


def plan(**workload):
    """Its exit status, seconds, gigabytes and last words, under a cap of 4 GB and 60 s."""
    file = studies.write_study(folder, model=model, schemes=[], tasks=[], workloads=[{"name": "own"} | workload])
    began = time.monotonic()
    finished = subprocess.run(
        [sys.executable, "-c", CAPPED, "timeout", "60", *studies.command("plan", file, "--assume-gpu", "H100")],
        capture_output=True,
        text=True,
    )
    status, kilobytes = map(int, finished.stdout.split()[-2:])
    return status, time.monotonic() - began, kilobytes / 1e6, finished.stderr.strip().replace(f"{folder}/", "")


def write_lines(name, lines):
    with (gzip.open if name.endswith(".gz") else open)(folder / name, "wt") as file:
        file.writelines(lines)
    return folder / name


def usual_files(rows):
    prompts = [f"Where is parcel {number}? {'It is late. ' * 20}" for number in range(rows)]
    chats = [json.dumps({"messages": [{"role": "user", "content": text}]}) + "\n" for text in prompts]
    yield "prompts", write_lines("log.jsonl", chats)
    yield "prompts", write_lines("log.jsonl.gz", chats)
    yield "prompts", write_lines("log.json", ["[", ",".join(chats), "]"])
    yield "prompts", write_lines("log.csv", ["prompt\n", "\n".join(prompts)])
    parquet.write_table(pa.table({"prompt": prompts}), folder / "log.parquet")
    yield "prompts", folder / "log.parquet"
    workbook = openpyxl.Workbook(write_only=True)
    sheet = workbook.create_sheet()
    for text in ["prompt", *prompts[: rows // 10]]:
        sheet.append([text])
    workbook.save(folder / "log.xlsx")
    yield "prompts", folder / "log.xlsx"
    yield "trace", write_lines("trace.csv", ["seconds,isl,osl\n", *(f"{row / 5},500,50\n" for row in range(rows))])


def oversized_files():
    yield write_lines("nested.jsonl", ['{"prompt": ', "[" * 10**5, "]" * 10**5, "}"])
    yield write_lines("line.csv", ["prompt\n", *["word " * 200_000] * 1000])
    yield write_lines("line.jsonl", ['{"prompt": "', *["word " * 200_000] * 1000])
    yield write_lines("rows.csv.gz", ["prompt\n", *["a\n" * 10**6] * 100])
    column = pa.DictionaryArray.from_arrays(pa.array([0] * 1000), pa.array(["word " * 10**6]))
    parquet.write_table(
        pa.table({"prompt": column}), folder / "expands.parquet", compression="zstd", store_schema=False
    )
    yield folder / "expands.parquet"
    with zipfile.ZipFile(folder / "expands.xlsx", "w", zipfile.ZIP_DEFLATED) as workbook:
        workbook.writestr("xl/worksheets/sheet1.xml", "<row/>" * 50_000_000)
    yield folder / "expands.xlsx"


for path in oversized_files():
    print("{}: exit {} in {:.1f} s. {}".format(path.name, *(outcome := plan(prompts=path))[:2], outcome[3]), flush=True)
    path.unlink()
small = {path.name: plan(**{key: path}) for key, path in usual_files(chosen.rows)}
for key, path in usual_files(10 * chosen.rows):
    (_, seconds, memory, _), (status, more_seconds, more_memory, _) = small[path.name], plan(**{key: path})
    growth = f"{more_seconds / seconds:.1f}x the time ({more_seconds:.1f} s), {more_memory / memory:.1f}x the memory"
    print(f"{path.name} at ten times the rows: exit {status}, {growth} ({more_memory:.2f} GB)", flush=True)
