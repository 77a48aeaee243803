"""Reading files. sapwood returns an encoded Table; a peer's whole job also parses dates and encodes categories."""

import json
import tempfile
from collections.abc import Callable, Sized
from functools import partial
from importlib import import_module
from pathlib import Path
from string import ascii_lowercase

import numpy as np
from harness import Case, Trial

BATCH_VALUES = 1 << 20
WIDE_COLUMN_COUNT, JSON_KEY_COUNT, JSON_KEYS_PER_ROW = 1000, 500, 3
TIME_FORMAT = "%m/%d/%Y %H:%M"
CSV_CONTENDERS = ["sapwood", "pandas", "pandas, whole job", "polars, whole job"]


def generate_mixed(random: np.random.Generator, size: int) -> dict[str, object]:
    """Floats with and without missing values, integers, few and many categories, a boolean and a date."""
    import pyarrow as pa

    columns = {f"measure_{index}": random.normal(0, 10**index, size).round(4) for index in range(4)}
    columns["incomplete"] = pa.array(random.random(size).round(3), mask=random.random(size) < 0.1)
    columns |= {f"count_{limit}": random.integers(limit, size=size) for limit in (100, 100_000)}
    for limit in (5, 2000):
        columns[f"text_{limit}"] = np.char.add("kind", random.integers(limit, size=size).astype(str))
    columns["flag"] = random.random(size) < 0.5
    columns["day"] = np.datetime64("2020-01-01") + random.integers(2000, size=size)
    return columns


def generate_numeric(column_count: int, random: np.random.Generator, size: int) -> dict[str, object]:
    """Three columns of floats to each column of integers."""
    return {
        f"x{index}": random.normal(0, 100, size).round(4) if index % 4 else random.integers(10_000, size=size)
        for index in range(column_count)
    }


def generate_formatted(random: np.random.Generator, size: int) -> dict[str, object]:
    """Floats of 17 digits, American timestamps, identifiers, and sentences that seldom repeat."""
    import pyarrow as pa
    import pyarrow.compute as pc

    columns = {f"measure_{index}": random.normal(size=size) for index in range(3)}
    times = pa.array(np.datetime64("2020-01-01", "s") + random.integers(10**8, size=size))
    columns |= {"time": pc.strftime(times, TIME_FORMAT), "key": ["k" + random.bytes(8).hex() for _ in range(size)]}
    words = ["".join(random.choice([*ascii_lowercase], 5)) for _ in range(2000)]
    return columns | {"comment": [" ".join(row) for row in random.choice(words, (size, 10))]}


# For each shape: the generator, the number of columns, and the bytes of a CSV row.
SHAPES = {
    "mixed": (generate_mixed, 11, 78.4),
    "numeric": (partial(generate_numeric, 20), 20, 156),
    "wide": (partial(generate_numeric, WIDE_COLUMN_COUNT), WIDE_COLUMN_COUNT, 7800),
    "formatted": (generate_formatted, 6, 154),
}


def write_once(name: str, write: Callable[[Path], object]) -> Path:
    if not (path := Path(tempfile.gettempdir()) / f"sapwood-{name}").exists():
        write(partial_path := path.with_suffix(".partial"))
        partial_path.replace(path)
    return path


def write_csv(shape: str, megabytes: float) -> Path:
    import pyarrow as pa
    from pyarrow import csv

    generate, column_count, row_bytes = SHAPES[shape]
    random, row_count = np.random.default_rng(0), int(megabytes * 1e6 / row_bytes)

    def write(path: Path) -> None:
        with open(path, "wb") as file:
            for start in range(0, row_count, batch_rows := BATCH_VALUES // column_count):
                options = csv.WriteOptions(include_header=start == 0, quoting_style="none")
                csv.write_csv(pa.table(generate(random, min(batch_rows, row_count - start))), file, options)

    return write_once(f"{shape}-{megabytes}.csv", write)


def write_parquet(shape: str, megabytes: float) -> Path:
    """The rows of the CSV file of this size, with pyarrow's default settings."""
    from pyarrow import csv, parquet

    source = write_csv(shape, megabytes)
    return write_once(f"{shape}-{megabytes}.parquet", lambda path: parquet.write_table(csv.read_csv(source), path))


def write_sparse_json(row_count: int) -> Path:
    random = np.random.default_rng(0)
    keys = random.integers(JSON_KEY_COUNT, size=(row_count, JSON_KEYS_PER_ROW))
    lines = (json.dumps({f"k{key}": int(random.integers(1000)) for key in row}) + "\n" for row in keys)
    return write_once(f"sparse-{row_count}.jsonl", lambda path: path.write_text("".join(lines)))


def get_csv_reader(contender: str, shape: str) -> Callable[[Path], Sized]:
    """The peers are told which columns hold dates and categories, which is their fastest way."""
    library = import_module(contender.partition(",")[0])
    if contender == "sapwood":
        return library.read
    if contender == "pandas" or shape in ("numeric", "wide"):
        return library.read_csv
    if shape == "formatted" and contender.startswith("pandas"):
        return partial(library.read_csv, parse_dates=["time"], date_format=TIME_FORMAT)
    if shape == "formatted":
        return lambda path: library.read_csv(path).with_columns(library.col("time").str.to_datetime(TIME_FORMAT))
    if contender.startswith("pandas"):
        return partial(library.read_csv, dtype={"text_5": "category", "text_2000": "category"}, parse_dates=["day"])
    types = {"text_5": library.Categorical, "text_2000": library.Categorical, "day": library.Date}
    return partial(library.read_csv, schema_overrides=types)


def create_trial(read: Callable[[Path], Sized], path: Path, small_path: Path) -> Trial:
    return Trial(lambda: len(read(path)), warm_up=lambda: read(small_path))


def prepare_csv(contender: str, shape: str, megabytes: float) -> Trial:
    return create_trial(get_csv_reader(contender, shape), write_csv(shape, megabytes), write_csv(shape, 0.1))


def prepare_parquet(contender: str, shape: str, megabytes: float) -> Trial:
    read = import_module("sapwood").read if contender == "sapwood" else import_module("pyarrow.parquet").read_table
    return create_trial(read, write_parquet(shape, megabytes), write_parquet(shape, 0.1))


def prepare_json(contender: str, row_count: int) -> Trial:
    library = import_module(contender)
    read = library.read if contender == "sapwood" else partial(library.read_json, lines=True)
    return create_trial(read, write_sparse_json(row_count), write_sparse_json(1000))


CASES = [
    *(
        Case(f"files/{name} {megabytes} MB {shape}", prepare, contenders, {"shape": shape, "megabytes": megabytes})
        for name, prepare, contenders in (
            ("csv", prepare_csv, CSV_CONTENDERS),
            ("parquet", prepare_parquet, ["sapwood", "pyarrow"]),
        )
        for megabytes in (0.1, 20, 200)
        for shape in SHAPES
    ),
    *(
        Case(f"files/sparse json {row_count} rows", prepare_json, ["sapwood", "pandas"], {"row_count": row_count})
        for row_count in (20_000, 80_000)
    ),
]
