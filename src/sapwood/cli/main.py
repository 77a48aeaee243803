"""The `sapwood` command. Commands import the library only when they run, which keeps `--help` quick."""

import gc
import signal
import sys
import warnings
from contextlib import nullcontext
from importlib import import_module

from cyclopts import App, CycloptsError, Parameter

from sapwood.cli.terminal import defer_output_errors, flush_standard_streams, prepare_standard_streams, print_message
from sapwood.runtime import environment
from sapwood.runtime.errors import SapwoodError

COMMANDS = (
    "fit",
    "predict",
    "describe",
    "evaluate",
    "compare",
    "cluster",
    "anomalies",
    "stream",
    "explain",
    "report",
    "drift",
    "export",
    "import_model",
    "warmup",
)
OUTPUT_FILE_OPTIONS = ("output", "save", "checkpoint", "plot", "predictions")
PATH_ERRORS = (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError)
BROKEN_PIPE_STATUS = 141  # As a shell reports for a process that SIGPIPE terminated.

app = App(
    name="sapwood",
    help="Learn from tables as they are: numbers, categories, text, dates and missing values, with no preparation.",
    help_format="plaintext",
    default_parameter=Parameter(negative=()),
)
for name in COMMANDS:
    app.command(
        vars(import_module(f"sapwood.cli.{name}"))[name], name=name.removesuffix("_model")
    )  # `import` is a keyword.


def _run_command(arguments: list[str] | None) -> int:
    """Run a command, showing each different warning once, as one line."""
    shown: set[str] = set()

    def show_warning(message: Warning | str, *_: object, **__: object) -> None:
        if (line := " ".join(str(message).split())) not in shown:
            shown.add(line)
            print_message(line)

    with warnings.catch_warnings():
        warnings.showwarning = show_warning
        command, bound, _ = app.parse_args(arguments, exit_on_error=False, print_error=False)
        writes_files = any(bound.arguments.get(option) for option in OUTPUT_FILE_OPTIONS)
        with defer_output_errors() if writes_files else nullcontext():
            return command(*bound.args, **bound.kwargs) or 0


def main(arguments: list[str] | None = None) -> int:
    """Run a command, and turn a user's error into one line and a non-zero exit."""
    try:
        status = _run_command(arguments)
        sys.stdout.flush()
    except CycloptsError as error:
        print_message(f"sapwood: {' '.join(str(error).split())} See sapwood --help.")
        return 2
    except SapwoodError as error:
        print_message(f"sapwood: {error}")
        return 1
    except BrokenPipeError:  # The reader, such as `head`, stopped before the result was complete.
        return BROKEN_PIPE_STATUS
    except OSError as error:
        advice = " Check the path and try again." * isinstance(error, PATH_ERRORS)
        cause = f"{error.filename}: {error.strerror}" if error.filename else error
        print_message(f"sapwood: {cause}.{advice}")
        return 1
    except KeyboardInterrupt:
        return 130
    return status


class _PandasBlocker:
    """Hides pandas, which PyArrow imports, if it is installed, only to test whether an argument is a pandas object."""

    def find_spec(self, name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError("This command does not use pandas.", name=name)


def start() -> int:
    """Run as a program."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # So that temporary files are removed.
    gc.set_threshold(100_000)  # Searching the libraries' objects for garbage, as they load and at exit, is slow.
    uses_dask = any(argument.startswith("--scheduler") for argument in sys.argv)
    if (
        sys.argv[1:2] in (["fit"], ["predict"], ["warmup"]) and not uses_dask
    ):  # These two libraries would double the time.
        environment.uses_sklearn = False
        sys.meta_path.insert(0, _PandasBlocker())
    prepare_standard_streams()
    status = main()
    flush_standard_streams()
    gc.freeze()
    return status
