"""Checks that a checkpoint's files are the model that its config describes."""

from collections.abc import Iterator

from quantstudy.errors import BadInputError
from quantstudy.models.checkpoint import Checkpoint
from quantstudy.models.folders import stray_weights
from quantstudy.models.weight_files import read_by_transformers
from quantstudy.planning.checks.libraries import LibraryChecks
from quantstudy.planning.incompatibility import Incompatibility
from quantstudy.schemes.scheme import Scheme
from quantstudy.units import format_count


def require_sound(model: Checkpoint, libraries: LibraryChecks) -> None:
    """Refuses a model whose files are whole, and are not that model."""
    libraries.model = libraries.model or model
    if not next(_check_whole(model), None) and (fault := _fault_of(model, libraries)):
        raise BadInputError(f"{model.source} cannot be studied. {fault}")


def check_files(scheme: Scheme, libraries: LibraryChecks) -> Iterator[Incompatibility]:
    source = scheme.source
    yield from _check_whole(source)
    if fault := _fault_of(source, libraries):
        yield Incompatibility(fault)
    is_here = source.weight_files and not source.missing_files()
    if scheme.weights.load == "checkpoint" and is_here and not read_by_transformers(source.folder, source.file_bytes):
        yield Incompatibility(
            f"The quantizers do not look for weights in {source.weight_files[0]}.",
            "Rename it to model.safetensors, or use a scheme that quantizes on the fly.",
        )


def _fault_of(source: Checkpoint, libraries: LibraryChecks) -> str | None:
    stray = None if source.missing_files() else stray_weights(source.folder)
    return stray or libraries.check_files(source).refusal


def _check_whole(source: Checkpoint) -> Iterator[Incompatibility]:
    if pointers := source.lfs_pointers():
        yield Incompatibility(
            f"{source.folder / pointers[0]} is only Git LFS's pointer to the file.", "Run `git lfs pull` in the folder."
        )
    if damaged := source.damaged_files():
        yield Incompatibility(
            f"{source.folder / damaged[0]} is truncated or damaged.", "Delete it, and download or copy it again."
        )
    if not source.on_hub and (missing := sorted(source.missing_files())):
        yield Incompatibility(
            f"{source.source} is not whole: it lacks {format_count(len(missing), 'file')}, such as {missing[0]}.",
            "Finish downloading or copying it.",
        )
