"""Options that several commands share."""

import json
import os
import sys
from collections.abc import Container, Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter

import sapwood
from sapwood.cli.terminal import print_message, print_result
from sapwood.io.options import FileOptions
from sapwood.runtime.errors import SapwoodError

if TYPE_CHECKING:
    from sapwood.data.large_table import LargeTable
    from sapwood.data.table import Table
    from sapwood.estimators.base import Estimator
    from sapwood.evaluation.display import Displayable

Names = Annotated[tuple[str, ...], Parameter(show_default=False)]
File = Annotated[FileOptions, Parameter(name="*", group="File", show_default=False, allow_leading_hyphen=True)]
Settings = Annotated[Names, Parameter(name="--set")]
Task = Literal["classification", "regression"]
Format = Literal["text", "html", "json"]
FORMAT_BY_SUFFIX: dict[str, Format] = {".html": "html", ".htm": "html", ".json": "json"}


@Parameter(name="*", group="Columns")
@dataclass(frozen=True)
class ColumnOptions:
    """The roles of the columns.

    Parameters
    ----------
    ignore
        A column to exclude. Repeat for more.
    categorical
        A numeric column to treat as categorical. Repeat for more.
    text
        A column to treat as free text, if it is not detected. Repeat for more.
    time
        Hold out the latest rows by this column, not random ones.
    groups
        Hold out together the rows that share a value of this column.
    """

    ignore: Names = ()
    categorical: Names = ()
    text: Names = ()
    time: str | None = None
    groups: str | None = None
    file: File = FileOptions()

    def read(self, path: Path, target: str | list[str] | None = None, **more_roles: Any) -> Table:
        """Read a table. `more_roles` are further arguments of `Table`."""
        from sapwood.io.reader import read

        roles = asdict(self)
        return read(path, target=target, **roles.pop("file"), **roles, **more_roles)

    def scan(
        self, path: Path, target: str | list[str] | None, on_workers: bool, weights: str | None = None
    ) -> LargeTable:
        from sapwood.distributed.scan import scan

        roles = asdict(self)
        return scan(path, target=target, on_workers=on_workers, weights=weights, **roles.pop("file"), **roles)


def apply_settings[Model: Estimator](estimator: Model, settings: tuple[str, ...]) -> Model:
    """Set each NAME=VALUE on the estimator. A value is JSON, or None, True or False, or else plain text."""
    from sapwood.model.peer_parameters import require_known_parameters

    for setting in settings:
        name, has_value, text = setting.partition("=")
        name = name.strip().replace("-", "_")
        if not has_value:
            raise SapwoodError(f"--set takes NAME=VALUE, such as max_depth=4, not {setting!r}.")
        try:
            value = json.loads({"None": "null", "True": "true", "False": "false"}.get(text, text))
        except ValueError:
            value = text
        require_known_parameters(type(estimator).__name__, [name], estimator.get_params())  # Nested names too.
        estimator.set_params(**{name: value})
    return estimator


def check_output(output: Path | None, *inputs: Path) -> None:
    """Refuse, before any work is done, an output that cannot be written or that is one of the inputs."""
    if output is None:
        return
    if output.is_dir():
        raise SapwoodError(f"The output {output} is a directory. Give the name of a file.")
    if not output.parent.is_dir():
        raise SapwoodError(f"The output's directory {output.parent} does not exist. Create it, or choose another.")
    for path in inputs:
        if output.is_file() and _is_same_file(path, output):
            raise SapwoodError(f"The output {output} is also an input, and would be lost. Choose another --output.")
        if path.is_dir() and output.resolve().is_relative_to(path.resolve()):
            raise SapwoodError(f"The output {output} is inside the input directory {path}. Choose another --output.")


def check_outputs(data: Path, **path_by_flag: Path | None) -> None:
    """Check each of a command's outputs against `data`, and against the other outputs."""
    for path in path_by_flag.values():
        check_output(path, data)
    check_distinct_files(**path_by_flag)


def check_distinct_columns(names: Iterable[str], other_names: Container[str]) -> None:
    """Refuse a name that both `--keep` and the command's own columns use."""
    if duplicates := [name for name in names if name in other_names]:
        raise SapwoodError(f"The output has its own column {duplicates[0]!r}. Rename yours to keep it.")


def check_distinct_files(**path_by_flag: Path | None) -> None:
    """Refuse two options that name one file, since the second would overwrite the first."""
    flag_by_path: dict[Path, str] = {}
    for flag, path in path_by_flag.items():
        if path is not None and (other := flag_by_path.setdefault(path.resolve(), flag)) != flag:
            raise SapwoodError(f"--{other} and --{flag.replace('_', '-')} name the same file. Give each its own.")


def _is_same_file(source: Path, output: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(sys.stdin.fileno()) if str(source) == "-" else source.stat(), output.stat())
    except OSError:
        return False


@Parameter(name="*", group="Classes")
@dataclass(frozen=True)
class CostOptions:
    """The positive class and the costs of errors.

    Parameters
    ----------
    positive
        The positive class. Of two classes, the default is the later in sorted order.
    false_positive_cost
        The cost of a false positive. It needs --positive.
    false_negative_cost
        The cost of a false negative. It needs --positive.
    """

    positive: str | None = None
    false_positive_cost: float | None = None
    false_negative_cost: float | None = None

    def to_arguments(self) -> dict[str, Any]:
        cost_by_kind = {"false_positive": self.false_positive_cost, "false_negative": self.false_negative_cost}
        costs = {kind: cost for kind, cost in cost_by_kind.items() if cost is not None}
        return {"positive": self.positive, "costs": costs or None}


def load_with_rows(model: Path, data: Path, target: Iterable[str], file: FileOptions) -> tuple[Estimator, Table]:
    """Load a model, and read rows with their true values, which are in its own target's column unless named."""
    estimator = sapwood.load(model)
    if estimator.task == "clustering":
        raise SapwoodError(f"{model} holds a {type(estimator).__name__}, which has no target to be scored on.")
    targets = list(target) or ([] if estimator.schema_.goals else estimator.target_names_)
    table = sapwood.read(data, schema=estimator.schema_, target=targets, **vars(file))
    print_message(*table.notes)
    return estimator, table


def write_result(result: Displayable, output_format: Format | None, output: Path | None) -> None:
    """Print a result, or write it in the format that the file's suffix names."""
    output_format = output_format or FORMAT_BY_SUFFIX.get(output.suffix.lower() if output else "", "text")
    if output_format == "json":
        text = json.dumps(result.to_dict(), indent=2)
    else:
        text = result.to_html() if output_format == "html" else result.to_text()
    if output is None:
        print_result(*text.split("\n"))
        return
    from sapwood.runtime.atomic_write import atomic_write

    with atomic_write(output) as file:
        file.write(f"{text}\n".encode())
    print_result(f"Wrote {output}.")
