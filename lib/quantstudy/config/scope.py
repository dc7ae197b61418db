"""A `Scope` is a study with its defaults filled in and its files read. The `Study` stays as the user wrote it."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field

from quantstudy.config.fields import NamesFile
from quantstudy.config.study import BASELINE, SchemeEntry, Study
from quantstudy.config.tasks import Task
from quantstudy.config.workloads import Workload
from quantstudy.hardware import Machine


class Scope(BaseModel):
    """The work that every variant of a study does, and where. Planning fills it in, and a `Plan` adds the variants."""

    study: Study
    machine: Machine
    folder: Path  # of its run
    # The study's flags and degrees of parallelism, as vLLM reads them. A stored plan has them in each scheme.
    inherited: SchemeEntry = Field(default=SchemeEntry(scheme=BASELINE), exclude=True)
    tasks: list[Task] = []  # with `standard` and the requests spelt out
    workloads: list[Workload] = []  # with `auto`, sweeps and their files' lengths spelt out
    target_rate: float | None = None  # the study's, or else that of a log's or a trace's busy period
    chat_template_kwargs: dict[str, Any] = {}  # the study's, over those of its `engine_args`
    kept_log: Annotated[str | None, NamesFile("requests")] = None  # where the run keeps the log as it was read
    untested: dict[str, str] = {}  # what cannot be tested here, and why
