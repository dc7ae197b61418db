"""The command: a thin door to the notebooks. Each subcommand imports only what it needs, so that `plan` is quick."""

import sys
from typing import Any

import click

from quantstudy.errors import BadInputError, ExplainedError, OverBudgetError


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except ExplainedError as error:
            click.echo(error, err=True)
            context.exit(2 if isinstance(error, BadInputError) else 3 if isinstance(error, OverBudgetError) else 1)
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


@main.command()
@click.argument("file")
def study(file: str) -> None:
    """Run a study and write its report."""
    from quantstudy.planning.plan import make_plan
    from quantstudy.study.reading import find_study_file, read_study

    parameters = read_study(find_study_file(file))
    if parameters.executor == "local":
        make_plan(parameters).require_something_to_run()  # here, where an error can still name the file's line
    from quantstudy.execute.door import run_study

    run_study(parameters)


@main.command()
@click.argument("file")
@click.option("--json", "as_json", is_flag=True, help="Print the variants as JSON, and nothing else.")
@click.option("--assume-gpu", metavar="CAPABILITY,GB,COUNT", help="Plan for other GPUs, such as 8.0,80,2.")
@click.option("--download", is_flag=True, help="Fetch the models and data, for a machine that will be offline.")
def plan(file: str, as_json: bool, assume_gpu: str | None, download: bool) -> None:
    """Check a study from configs alone, and list its variants."""
    import contextlib

    from quantstudy.planning.describe import describe_plan, plan_as_json
    from quantstudy.planning.plan import make_plan
    from quantstudy.study.machine import detect_machine
    from quantstudy.study.reading import find_study_file, read_study

    planned = make_plan(read_study(find_study_file(file)), detect_machine(assume_gpu))
    click.echo(plan_as_json(planned) if as_json else describe_plan(planned, commands=True))
    planned.require_something_to_run()
    if download:
        from quantstudy.execute.preparing import fetch

        with contextlib.redirect_stdout(sys.stderr):
            fetch(planned)
        click.echo("Everything that this study reads is now on this machine.", err=True)


@main.command()
@click.argument("run")
def report(run: str) -> None:
    """Render a run's report again."""
    from quantstudy.execute.notebooks import render_report
    from quantstudy.runs.folder import Run

    click.echo(render_report(Run(run)))
