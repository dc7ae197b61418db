"""The time of `max_size`, of the same study once it is finished, of `export` and of `compare`, with empty caches."""

import re
import sys
import time

from common import options, study, timed, use_cold_caches
from quantstudy.api import compare, serve
from quantstudy.models.checkpoint import download, find_files

chosen = options(__doc__, model="EleutherAI/pythia-160m", size="150MB")
download(find_files(chosen.model))
use_cold_caches(chosen.folder)
parameters = {"model": chosen.model, "max_size": chosen.size, "schemes": [], "modes": "compiled", "tasks": "builtin"}
parameters |= {"dtype": "bfloat16", "accuracy_seconds": 60}

results, seconds = study(chosen.folder, "fit", **parameters)
print(f"max_size: {seconds:.0f} s. Its steps:", flush=True)
print(*re.findall(r"(?m)^\[.*", (chosen.folder / "fit.log").read_text()), sep="\n")
print(f"The finished study again: {study(chosen.folder, 'fit', **parameters)[1]:.1f} s", flush=True)

export = [sys.executable, "-m", "quantstudy", "export", results.run.folder, "auto", chosen.folder / "export"]
print(f"export: {timed(export, chosen.folder / 'export.log'):.1f} s", flush=True)

began = time.monotonic()
with serve(chosen.model, dtype="bfloat16") as plain, serve(chosen.model, "int8wo", dtype="bfloat16") as quantized:
    served = time.monotonic()
    compare(plain, quantized)
    print(f"serve, twice: {served - began:.0f} s; compare: {time.monotonic() - served:.0f} s")
