"""How near was the plan's forecast to the time that finished studies took?"""

import nbformat
from common import options
from quantstudy.planning.describing.duration import forecast_seconds
from quantstudy.runs.folder import Run

chosen = options(__doc__, runs="runs/quick")
for folder in chosen.runs.split(","):
    run = Run(folder)
    took = nbformat.read(run.notebook("study"), 4).metadata.papermill.duration
    forecast = forecast_seconds(run.plan)
    print(f"{run.folder.name}: forecast {forecast} s, took {took:.0f} s, a ratio of {forecast / took:.2f}")
