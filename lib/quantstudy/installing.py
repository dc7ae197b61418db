"""An installed package: the pinned environment that `setup` builds for it, and the copies that `init` makes."""

import os
import re
import sys
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn

from quantstudy.errors import BadInputError, writing_in
from quantstudy.files import digest, read_text, write_atomically
from quantstudy.paths import COPY_MARK, IS_CHECKOUT, MANUAL, NOTEBOOKS, READY_STUDIES, ROOT, SCHEMA

_INSIDE = "QUANTSTUDY_PACKAGE"


def _environments() -> Path:
    if IS_CHECKOUT:
        return ROOT / ".environment"
    data = Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share").expanduser()
    return data / "quantstudy" / digest(str(ROOT))


def run_in_pinned_environment(arguments: list[str]) -> NoReturn:
    """Replaces this process with the `run` script, which builds that environment and links this package into it."""
    environment = {name: value for name, value in os.environ.items() if name != "QUANTSTUDY_PYTHON"}
    if not IS_CHECKOUT:
        about = next(path for path in metadata.files("quantstudy") or [] if path.name == "METADATA")
        environment |= {
            "QUANTSTUDY_ENVIRONMENTS": str(_environments()),
            _INSIDE: str(ROOT.parent.parent / about.parent),
        }
    os.execvpe("bash", ["bash", str(ROOT / "run"), *arguments], environment)


def move_to_vllm() -> None:
    """Starts the command again in the pinned environment, if `setup` has built one and there is no vLLM here."""
    if _INSIDE not in os.environ and not find_spec("vllm") and any(_environments().glob("*.stamp")):
        run_in_pinned_environment(sys.argv[1:])


def _page_for_copy(page: Path) -> bytes:
    """A page of the manual with its links mended: a copy has the schema beside the study, and no published reports."""
    text = page.read_text(encoding="utf-8").replace(f"(../params/{SCHEMA.name})", f"(../{SCHEMA.name})")
    return re.sub(r"\[([^]]+)\]\(\.\./reports/[^)]*\)", r"\1", text).encode()


def _files_named(study: Path) -> list[Path]:
    """The files in params/ that a ready study names, such as a trace, alone or by their folder."""
    named = [ROOT / name for name in re.findall(r": (params/[\w./-]+)", read_text(study))]
    files = sorted(path for path in READY_STUDIES.rglob("*") if path.is_file())
    return [path for path in files if path in named or path.parent in named]


def init(folder: Path, study: Path) -> list[Path]:
    """Copies the notebooks, the manual and a study into a folder, and returns the paths to show."""
    if not study.is_file():
        names = ", ".join(sorted(path.stem for path in READY_STUDIES.glob("*.yaml")))
        raise BadInputError(f"There is no study {study}. Choose from: {names}.")
    # The notebooks link to the manual, so it comes along, under a name that a project's own docs/ leaves free.
    copies = {
        folder / "notebooks" / path.name: path.read_bytes().replace(b"(../docs/", b"(../manual/")
        for path in sorted(NOTEBOOKS.glob("*.ipynb"))
    }
    copies |= {folder / "manual" / path.name: _page_for_copy(path) for path in sorted(MANUAL.glob("*.md"))}
    copies |= {folder / "manual" / path.name: path.read_bytes() for path in sorted(MANUAL.glob("*.png"))}
    copies |= {folder / path.relative_to(ROOT): path.read_bytes() for path in _files_named(study)}
    copies[folder / SCHEMA.name] = SCHEMA.read_bytes()
    copies[folder / "study.yaml"] = f"# yaml-language-server: $schema={SCHEMA.name}\n{read_text(study)}".encode()
    if taken := [path for path in copies if path.exists()]:
        raise BadInputError(f"{taken[0]} exists, and nothing was changed. Move it away, or name another folder.")
    with writing_in(folder, "Choose another folder."):
        for path, content in copies.items():
            write_atomically(path, content)
        (folder / "notebooks" / COPY_MARK).write_text("Studies that start in the folder above use these notebooks.\n")
    return [folder / name for name in ("study.yaml", "notebooks", "manual")]
