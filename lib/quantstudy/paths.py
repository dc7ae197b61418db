"""Where the notebooks, ready studies and locks are: in the checkout, or inside the installed package."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent

IS_CHECKOUT = not (_PACKAGE / "bundled").is_dir()
ROOT = _PACKAGE.parents[1] if IS_CHECKOUT else _PACKAGE / "bundled"
NOTEBOOKS = ROOT / "notebooks"
READY_STUDIES = ROOT / "params"
SCHEMA = READY_STUDIES / "study.schema.json"
REPORTS = ROOT / "reports"
MANUAL = ROOT / "docs"
COMMAND = "./run" if IS_CHECKOUT else "quantstudy"  # as this user types it, for remedies
OWNER_ONLY = 0o700  # the permissions of a folder that holds a user's text
COPY_MARK = ".quantstudy"  # in a notebooks/ folder that `init` filled


def notebook_path(name: str) -> Path:
    """The user's copy of a notebook if the working folder has one, or else the package's."""
    copy = Path("notebooks").resolve() / f"{name}.ipynb"
    return copy if copy.exists() and copy.with_name(COPY_MARK).exists() else NOTEBOOKS / copy.name


def is_in_notebooks_folder() -> bool:
    return Path.cwd() == NOTEBOOKS or Path(COPY_MARK).exists()
