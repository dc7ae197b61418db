"""How near were a finished study's forecast, and the time left that it showed a quarter of the way, to the truth?"""

import re

import nbformat
from common import options
from quantstudy.runs.folder import Run

LINE = re.compile(r"\[([\d:]+) +\d+%, about (\d+) (s|min) left\]")


def seconds_of(clock: str) -> int:
    return sum(int(part) * 60**place for place, part in enumerate(reversed(clock.split(":"))))


chosen = options(__doc__, runs="runs/quick")
for folder in chosen.runs.split(","):
    notebook = nbformat.read(Run(folder).notebook("study"), 4)
    took = notebook.metadata.papermill.duration
    said = ["".join(output.get("text", "") for output in cell.get("outputs", [])) for cell in notebook.cells]
    working = next(place for place, text in enumerate(said) if LINE.search(text))
    before = sum(cell.metadata.papermill.duration for cell in notebook.cells[:working])
    lines = [
        (before + seconds_of(clock), int(left) * (1, 60)[unit == "min"])
        for clock, left, unit in LINE.findall(said[working])
    ]
    spent, left = max(line for line in lines if line[0] <= max(took / 4, lines[0][0]))  # which stood on the screen
    forecast = re.search(r"Forecast: about (.*?),", "".join(said))[1]
    print(
        f"{folder}: took {took:.0f} s, of a forecast {forecast}. After {spent:.0f} s it showed {left} s left, "
        f"{left / (took - spent):.2f} times the truth"
    )
