"""How much processor time do the calls on runs take, for a few runs and for many, and for very many items?"""

import json
import os
import shutil
import time
from collections.abc import Callable

from common import options
from helpers.made_up_runs import scores, timed_run, wobble
from quantstudy.api import joint, open_run, open_runs
from quantstudy.report.csv_files import items_csv
from quantstudy.runs.published import find_run_folder

chosen = options(__doc__, run="compile-cpu-small")
os.environ["QUANTSTUDY_CACHE"] = str(chosen.folder / "cache")


def show(name: str, call: Callable[[], object]) -> None:
    began = time.process_time()
    call()
    print(f"  {name}: {time.process_time() - began:.1f} s", flush=True)


for count in (2, 100):
    folder = chosen.folder / f"{count}-runs"
    for number in range(count):
        manifest = shutil.copytree(find_run_folder(chosen.run), folder / str(number)) / "run.json"
        manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"published_as": f"{count}/{number}"}))
    print(f"{count} runs like {chosen.run}")
    show("open_runs and its figures, for runs from another machine", lambda own=folder: open_runs(own).figures)
    show("the same for runs that this machine has made or opened", lambda own=folder: open_runs(own).figures)
    runs = open_runs(folder)
    show("table", lambda own=runs: own.table().to_latex())
    show("joint charts", lambda own=runs: joint.size_charts(own) + joint.tradeoff_charts(own))

for count in (1000, 500_000):
    run = timed_run(chosen.folder / f"{count}-items", lambda scheme, _, round: wobble(scheme, round), schemes="int8wo")
    for scheme, loss in {"baseline": 0, "int8wo": 0.01}.items():
        run.save(scores(scheme, loss, count))
    print(f"{2 * count:,} items")
    show("items", lambda own=run: open_run(own.folder).items)
    show("items.csv", lambda own=run: items_csv(open_run(own.folder)))
    show("open_runs and its figures", lambda own=run: open_runs([own.folder]).figures)
