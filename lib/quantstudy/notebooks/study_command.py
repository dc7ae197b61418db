"""`quantstudy study`: study.ipynb through papermill, with its errors turned back into sentences."""

import logging
import sys
import tempfile
from pathlib import Path

from nbclient.exceptions import DeadKernelError
from papermill import PapermillExecutionError

from quantstudy import errors
from quantstudy.config.study import Study
from quantstudy.files import write_atomically
from quantstudy.notebooks.runner import execute
from quantstudy.runs.folder import Run


def run_study(study: Study) -> None:
    logging.getLogger("papermill").setLevel(logging.CRITICAL)
    # Written aside at first, because the run's folder may be another study's.
    with tempfile.TemporaryDirectory(prefix="quantstudy-") as scratch:
        executed, failure = Path(scratch) / "study.ipynb", None
        try:
            parameters = study.model_dump(mode="json", exclude_unset=True)
            # An interrupted kernel would log a traceback of its own sockets.
            quiet = ["--IPKernelApp.log_level=CRITICAL"]
            execute("study", executed, parameters, stdout_file=sys.stdout, extra_arguments=quiet)
        except DeadKernelError:
            raise errors.ExplainedError(
                "The study's kernel was killed; check `dmesg` for a lack of memory. "
                "Finished results are safe, and the same command carries on."
            ) from None
        except PapermillExecutionError as error:
            kind = getattr(errors, error.ename, None)
            if error.ename == "KeyboardInterrupt":
                raise KeyboardInterrupt from None
            if not kind and error.ename != "ChildFailedError":
                raise
            if kind not in (errors.VariantsFailedError, errors.OverBudgetError):
                raise (errors.BadInputError if kind is errors.BadInputError else errors.ExplainedError)(
                    error.evalue
                ) from None
            failure = kind(error.evalue)
        write_atomically(Run(study.run_folder).notebook("study"), executed.read_bytes())
        if failure:
            raise failure
