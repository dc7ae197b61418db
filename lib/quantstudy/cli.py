"""The `quantstudy` command. Each subcommand imports only what it needs, so that `plan` is quick."""

import contextlib
import functools
import gc
import io
import os
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from quantstudy import installing
from quantstudy.errors import BadInputError, DiskFullError, ExplainedError, is_disk_full
from quantstudy.files import user_path


class _Commands(click.Group):
    """Ends any subcommand's explained error with its message and exit status."""

    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except ExplainedError as error:
            click.echo(error, err=True)
            context.exit(error.exit_status)
        except OSError as error:
            if not is_disk_full(error):
                raise
            click.echo(DiskFullError(error.filename or "quantstudy's files"), err=True)
            context.exit(DiskFullError.exit_status)
        except KeyboardInterrupt:
            click.echo("Interrupted. What had finished is kept, and the same command carries on.", err=True)
            context.exit(130)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="quantstudy")
def main() -> None:
    """Which quantization should I serve? Measured on real vLLM, answered in one HTML report.

    FILE is a study file, or the name of one in params/. The exit status is 0 if no variant failed, 1 if one did, 2
    for bad input, and 3 if an accuracy budget with `fail_on` is not kept.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal without × should not end a study
        sys.stdout.reconfigure(errors="replace")
    gc.set_threshold(100_000)  # a fifth of the time of imports is otherwise spent walking the growing heap


def _study_input(command: Any) -> Any:
    model = click.option("--model", help="A hub id or a folder.")
    max_size = click.option("--max-size", metavar="SIZE", help="Make the best model of this size, such as 5GB.")
    serve = click.option("--serve", metavar="COMMAND", help="Your `vllm serve` command, or a file that holds it.")
    log = click.option("--log", metavar="FILE", help="A log of your requests.")
    keys = click.option("--set", "keys", multiple=True, metavar="KEY=VALUE", help="Any key of a study, in YAML.")
    return click.argument("file", required=False)(model(max_size(serve(log(keys(command))))))


def _read(file: str | None, keys: tuple[str, ...], **options: str | None) -> Any:
    from quantstudy.config.loader import check_study, find_study_file, read_assignments, read_study
    from quantstudy.planning.entries import check_inputs

    given = read_assignments(keys) | {key: value for key, value in options.items() if value is not None}
    if not (file or given.keys() & {"model", "serve"}):
        raise BadInputError("Name a study file, a --model, or your `vllm serve` command as --serve.")
    return read_study(find_study_file(file), check_inputs, **given) if file else check_study(given, also=check_inputs)


@main.command()
@_study_input
def study(**given: Any) -> None:
    """Run a study and write its report."""
    installing.move_to_vllm()
    from quantstudy.data.lm_eval_tasks import indexing_meanwhile
    from quantstudy.notebooks.study_command import run_study

    parameters = _read(**given)
    with indexing_meanwhile(parameters):
        run_study(parameters)


@main.command()
@click.argument("run", type=user_path)
@click.option("--model", help="Where the model is here, if it was a folder.")
@click.option("--data-dir", help="A local mirror of the tasks' data sets.")
@click.option("--log", help="The log of requests, if the run does not hold it.")
@click.option("--file", "files", multiple=True, metavar="NAME=PATH", help="Where a file is that the run does not hold.")
@click.option("--run-code", is_flag=True, help="Run the function or the modifiers that the run's author wrote.")
def reproduce(run: Path, files: tuple[str, ...], run_code: bool, **overrides: str | None) -> None:
    """Measure a run or a published report again. Exits 0 if it agrees, and 3 if it differs."""
    installing.move_to_vllm()
    from quantstudy.analysis.frames import Results
    from quantstudy.errors import OverBudgetError, VariantsFailedError
    from quantstudy.notebooks.study_command import run_study
    from quantstudy.reproducing import compare_runs, study_that_repeats
    from quantstudy.runs.published import find_run_folder

    earlier = Results(find_run_folder(run))
    again = study_that_repeats(earlier, files, run_code, **overrides)
    with contextlib.suppress(OverBudgetError, VariantsFailedError):  # as the earlier run may have ended too
        run_study(again)
    later = Results(again.run_folder)
    agrees, account = compare_runs(earlier, later)
    click.echo(f"\n{account}")
    if not agrees:
        sys.exit(1 if any(map(later.failure, earlier.measured)) else 3)


@main.command()
@_study_input
@click.option("--json", "as_json", is_flag=True, help="Print the variants as JSON, and nothing else.")
@click.option("--commands", is_flag=True, help="Also print each server's command.")
@click.option(
    "--assume-gpu", metavar="CARD", help="Plan for other GPUs: H100, H100x8, or CAPABILITY,GB,COUNT as in 8.0,80,2."
)
@click.option("--download", is_flag=True, help="Fetch the models and data, for a machine that will be offline.")
def plan(as_json: bool, commands: bool, assume_gpu: str | None, download: bool, **given: Any) -> None:
    """Check a study without loading any weights, and list its variants."""
    installing.move_to_vllm()
    from quantstudy.executors.cluster import machine_for
    from quantstudy.hardware import detect_machine
    from quantstudy.planning.describing import describe_plan, plan_as_json
    from quantstudy.planning.planner import make_plan

    parameters = _read(**given)
    machine = detect_machine(assume_gpu) if assume_gpu else machine_for(parameters)
    planned = make_plan(parameters, machine)
    click.echo(plan_as_json(planned) if as_json else describe_plan(planned, commands))
    planned.require_something_to_run()
    if download:
        from quantstudy.stages.preflight import fetch

        with contextlib.redirect_stdout(sys.stderr):
            fetch(planned)
        click.echo("Everything that this study reads is now on this machine.", err=True)


@main.command()
@click.argument("runs", type=user_path, nargs=-1, required=True)
@click.option(
    "--output", type=user_path, help="Where a comparison goes; by default comparison.html, beside the first run."
)
def report(runs: tuple[Path, ...], output: Path | None) -> None:
    """Render a run's report again, or compare several."""
    from quantstudy.report.page import require_replaceable, write_page
    from quantstudy.runs.folder import Run
    from quantstudy.runs.published import find_run_folder

    opened = [Run(find_run_folder(run)) for run in runs]
    remedy = "Choose another --output."
    if output:
        require_replaceable(output, remedy)
    if len(opened) == 1:
        from quantstudy.report.render import render_report

        rendered = render_report(opened[0], here=True)
        if not output:
            click.echo(rendered)
            return
        page = rendered.read_text(encoding="utf-8")
    else:
        from quantstudy.analysis.frames import Runs
        from quantstudy.report.joint import comparison_page

        page = comparison_page(Runs(opened))
        output = output or opened[0].folder.parent / "comparison.html"
    write_page(output, page, remedy)
    click.echo(output)


@main.command()
@click.argument("run", type=user_path)
@click.argument("scheme")
@click.argument("folder", type=user_path)
@click.option("--mode", type=click.Choice(["eager", "graphs", "compiled"]), help="By default, the verdict's.")
def export(run: Path, scheme: str, folder: Path, mode: str | None) -> None:
    """Write a scheme's checkpoint or config, ready to deploy."""
    installing.move_to_vllm()
    from quantstudy.analysis.frames import Results
    from quantstudy.publishing.export import export_scheme
    from quantstudy.runs.published import find_run_folder
    from quantstudy.stages.quantize import remake_checkpoint

    results = Results(find_run_folder(run))
    click.echo(export_scheme(results, scheme, folder, mode, functools.partial(remake_checkpoint, results.plan)))


@main.command()
@click.argument("run", type=user_path)
@click.option("--name", help="Of the published folder; by default, the run's.")
@click.option("--to", "reports", type=user_path, default="reports", show_default=True)
@click.option(
    "--with-inputs/--without-inputs",
    help="Include your task files, calibration text and recipes, and the times and lengths of your traces.",
)
@click.option("--with-names", is_flag=True, help="Include the names of your files, and of a private log's slices.")
def publish(run: Path, name: str | None, reports: Path, with_inputs: bool, with_names: bool) -> None:
    """Copy a report and its data to reports/, and write their index."""
    from quantstudy.analysis.frames import Results
    from quantstudy.publishing.publish import own_text_in, publish_run
    from quantstudy.runs.folder import Run

    page = publish_run(Results(run), reports, name, with_inputs, with_names)
    if own_text := own_text_in(Results(Run(page.parent))):
        click.echo("\n  ".join(["This text of your own is in the published folder:", *own_text]), err=True)
    click.echo(page)


@main.command()
@click.argument("action", type=click.Choice(["list", "clear"]), default="list")
@click.argument("names", nargs=-1)
def cache(action: str, names: tuple[str, ...]) -> None:
    """List the cached checkpoints and compiled graphs, or clear the named ones or all."""
    from quantstudy.cache import cache_entries, cache_folder, clear_entry
    from quantstudy.serving.devices import devices_in_use
    from quantstudy.units import format_bytes

    if action == "clear" and (holder := devices_in_use()):
        raise BadInputError(f"The cache may be in use by {holder}. Clear it when that has ended.")
    sizes = cache_entries(names)
    for folder, size in sizes.items():
        if action == "clear":
            clear_entry(folder)
        click.echo(f"{format_bytes(size):>9}  {folder.name}")
    total = format_bytes(sum(sizes.values()))
    where = "cleared from" if action == "clear" else "in"
    click.echo(f"{total:>9}  {where} {cache_folder()}")


@main.command("check-gpu")
def check_gpu() -> None:
    """Try the parts of a study that need a GPU and PyTorch, but not vLLM."""
    if not find_spec("torch"):
        installing.move_to_vllm()
        raise BadInputError("These checks need PyTorch. Install it, or run `quantstudy setup`.")
    from quantstudy.gpu_checks import run_checks

    failed = []
    for outcome in run_checks():
        click.echo(f"{outcome.check:<20}  {outcome.status:<7}  {outcome.detail}")
        if outcome.status == "failed":
            failed.append(outcome.check)
    if failed:
        raise ExplainedError(f"Failed: {', '.join(failed)}. Leave such schemes or modes out of a study on this GPU.")


@main.command()
def schema() -> None:
    """Print the JSON Schema of study files."""
    from quantstudy.config.study import study_schema

    click.echo(study_schema())


@main.command()
def kernel() -> None:
    """Register this environment's kernel with your own Jupyter."""
    installing.move_to_vllm()
    from ipykernel.kernelspec import install

    # The compiler and the other programs of a study lie beside this Python.
    variables = {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}${{PATH}}",
        "PYTHONPATH": "",
        "PYTHONNOUSERSITE": "1",
        "JUPYTER_PREFER_ENV_PATH": "1",
    }
    folder = install(user=True, kernel_name="quantstudy", display_name="quantstudy", env=variables)
    click.echo(f"Choose the kernel `quantstudy` in your Jupyter. It is registered in {folder}.")


@main.command()
def setup() -> None:
    """Build the pinned environment, which studies then use if this one has no vLLM."""
    installing.run_in_pinned_environment(["exec", "echo", "The pinned environment is ready."])


@main.command()
@click.argument("folder", type=user_path, default=".")
@click.option("--study", "name", default="quick", show_default=True, help="The ready study to start from.")
def init(folder: Path, name: str) -> None:
    """Copy the notebooks, a study and the manual into a folder, to edit."""
    from quantstudy.config.loader import find_study_file

    click.echo("\n".join(map(str, installing.init(folder, find_study_file(name)))))


@main.command("exec", context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True)
def execute(command: tuple[str, ...]) -> None:
    """Run any command in the environment that studies use, such as `jupyter lab`."""
    from quantstudy.processes.child import child_environment

    installing.move_to_vllm()
    try:
        os.execvpe(command[0], command, child_environment())
    except OSError as error:
        raise BadInputError(f"Cannot run {command[0]}: {error.strerror}. Check its name.") from None
