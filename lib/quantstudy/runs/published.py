"""Finding a run by its folder, or by the name that it was published under."""

import contextlib
import glob
from pathlib import Path

from quantstudy.config.study import Study
from quantstudy.errors import BadInputError, suggest
from quantstudy.files import user_path
from quantstudy.paths import REPORTS, is_in_notebooks_folder
from quantstudy.runs.folder import MANIFEST, Run


def published_folders() -> dict[str, Path]:
    """The project's own and, in place of any of the same name, those in the working folder's reports/."""
    manifests = [path for reports in (REPORTS, Path("reports")) for path in sorted(reports.glob(f"[!.]*/{MANIFEST}"))]
    return {path.parent.name: path.parent for path in manifests}


def find_run_folder(run: str | Path) -> Path:
    folder = user_path(run)
    published = published_folders()
    if (folder / MANIFEST).exists():
        return folder
    if is_in_notebooks_folder() and (".." / folder / MANIFEST).exists():  # where JupyterLab starts a new notebook
        return ".." / folder
    if folder.name in published and folder.parent in (Path(), Path("reports")):
        return published[folder.name]
    if folder.exists() or len(folder.parts) > 1 or not published:
        return folder  # opening it says what it lacks
    raise BadInputError(
        f"`{run}` is not a run: no folder or published run has that name. {suggest(str(run), published)}"
    )


def unnamed_runs(study: Study) -> list[Run]:
    """For a study without a `name`: the run that has its model's name, and those that were put beside that one."""
    usual = study.run_folder
    runs = []
    for folder in [] if study.name else [usual, *sorted(usual.parent.glob(f"{glob.escape(usual.name)}-*/"))]:
        with contextlib.suppress(BadInputError):
            if not (run := Run(folder)).plan.study.name or folder == usual:
                runs.append(run)
    return runs


def folder_filled_by(study: Study) -> Path:
    """The folder in which a study has been run."""
    return next((run.folder for run in unnamed_runs(study) if run.plan.study.is_like(study)), study.run_folder)
