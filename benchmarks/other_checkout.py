"""The time of whole commands with empty caches, here and in a checkout of another release."""

import json
import sys
from pathlib import Path

from common import MODEL, options, timed, use_cold_caches

HERE = Path(__file__).resolve().parents[1]

chosen = options(__doc__, other="", jobs="plan,report,quick,bill")
if not chosen.other or not (Path(chosen.other) / "run").is_file():
    sys.exit("Give --other, the folder of another checkout, such as one that `git worktree add` has made.")
checkouts = {"other": Path(chosen.other).resolve(), "this": HERE}

bill = chosen.folder / "bill.yaml"
traffic = {"name": "chat", "input_tokens": 192, "output_tokens": 12, "rate": 2, "slo": {"ttft_ms": 3000}}
settings = {"name": "bill", "model": MODEL, "schemes": [], "modes": "compiled", "tasks": [], "target_rate": 10}
bill.write_text(json.dumps(settings | {"workloads": [traffic]}))


def arguments(job: str, folder: Path) -> list[str | Path]:
    """Both checkouts get the same files, which are the other's."""
    other = checkouts["other"]
    return {
        "plan": ["plan", other / "params/catalogue-cpu.yaml"],
        "report": ["report", other / "reports/catalogue-135m", "--output", folder / "report.html"],
        "quick": ["study", other / "params/quick.yaml"],
        "bill": ["study", bill],
    }[job]


for checkout in checkouts.values():
    timed([checkout / "run", "exec", "true"], chosen.folder / "install.log")
for job in chosen.jobs.split(","):
    seconds = {}
    for name, checkout in checkouts.items():
        folder = chosen.folder / f"{job}-{name}"
        folder.mkdir()
        use_cold_caches(folder)
        seconds[name] = timed([checkout / "run", *arguments(job, folder)], folder / "output.log", cwd=folder)
    print(f"{job}: {seconds['this']:.1f} s against {seconds['other']:.1f}, or {seconds['this'] / seconds['other']:.2f}")
