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
    """The user's own copy, if the working folder has one."""
    own = Path("notebooks").resolve()
    return (own if (own / COPY_MARK).exists() and (own / f"{name}.ipynb").exists() else NOTEBOOKS) / f"{name}.ipynb"
