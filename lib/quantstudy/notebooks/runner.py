"""Running the stages' notebooks with papermill."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from quantstudy.paths import notebook_path
from quantstudy.processes.child import Child, child_environment, read_job
from quantstudy.runs.folder import Run


def execute(notebook: str, output: Path, parameters: dict[str, Any], **options: Any) -> None:
    import papermill
    from traitlets.config import Config

    os.environ["JUPYTER_PREFER_ENV_PATH"] = "1"  # a `python3` kernel of the user's own would lack these packages
    output.parent.mkdir(parents=True, exist_ok=True)
    # papermill fills parameters into the braces of a path.
    paths = [str(path).replace("{", "{{").replace("}", "}}") for path in (notebook_path(notebook), output)]
    with tempfile.TemporaryDirectory(prefix="quantstudy-") as private:  # so that the kernel opens no port
        config = Config({"KernelManager": {"transport": "ipc", "ip": f"{private}/kernel"}})
        papermill.execute_notebook(*paths, parameters, progress_bar=False, start_timeout=300, config=config, **options)


def start_stage(
    run: Run,
    notebook: str,
    label: str,
    parameters: dict[str, Any],
    environment: Mapping[str, str] | None = None,
) -> Child:
    job = {"notebook": notebook, "output": str(run.notebook(label)), "parameters": parameters}
    log = run.log(f"{label}-notebook")
    return Child("quantstudy.notebooks.runner", job, log, child_environment() | dict(environment or {}))


if __name__ == "__main__":
    _job = read_job()
    execute(_job["notebook"], Path(_job["output"]), _job["parameters"])
