"""The ``daskmeans`` command. Its modules import NumPy and Dask inside functions, so that ``--help`` is quick."""

import atexit
import gc

import typer

from daskmeans.cli.commands import add_command
from daskmeans.cli.fit import run_fit
from daskmeans.cli.info import run_info
from daskmeans.cli.predict import run_predict
from daskmeans.cli.select_k import run_select_k
from daskmeans.cli.update import run_update

application = typer.Typer(
    help="Fast k-means for data larger than RAM.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
add_command(application, "fit", run_fit)
add_command(application, "predict", run_predict)
add_command(application, "update", run_update)
add_command(application, "select-k", run_select_k)
add_command(application, "info", run_info)


def main() -> None:
    atexit.register(gc.freeze)  # The collections at exit would visit a million imported objects.
    application(prog_name="daskmeans")
