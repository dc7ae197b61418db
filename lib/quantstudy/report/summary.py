"""The end of a study, in a terminal."""

from quantstudy.analysis.findings import all_findings
from quantstudy.analysis.results import Results
from quantstudy.report.tables import summary_table
from quantstudy.runs.records import Failure, VariantKey


def describe_failure(key: VariantKey | str, failure: Failure) -> str:
    return (
        f"{key} failed while {failure.stage}. {failure.meaning}\n"
        f"    Error:  {failure.error}\n    Remedy: {failure.remedy}\n    Log:    {failure.log}"
    )


def describe_results(results: Results) -> str:
    failures = [describe_failure(key, failure) for key in results.keys if (failure := results.failure(key))]
    parts = [
        summary_table(results).to_string(index=False),
        "\n".join(f"- {finding}" for finding in all_findings(results)),
        *failures,
        f"Report, with intervals: {results.run.report}",
    ]
    return "\n" + "\n\n".join(filter(None, parts))
