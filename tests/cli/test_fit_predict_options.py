import json
import uuid

import openpyxl
import pyarrow as pa
import pytest
from pyarrow import parquet

import sapwood as sw
from sapwood.cli.main import main
from sapwood.io import sources


@pytest.fixture(autouse=True)
def fit_model(tmp_path, monkeypatch):
    """Rows with x = 0 are mostly "no" by count and "yes" by weight."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.csv").write_text("x,w,y\n" + "0,1,no\n0,1,no\n0,9,yes\n1,1,=no\n" * 10)
    arguments = ["--target", "y", "--model", "tree", "--weights", "w", "--positive", "yes", "--output", "model"]
    assert main(["fit", "train.csv", *arguments, "--set", "ccp_alpha=0"]) == 0


def test_fit_uses_weights_and_saves_positive():
    model = sw.load("model")
    assert (model.schema_.names, model.positive, model.predict([{"x": 0}]).tolist()) == (["x"], "yes", ["yes"])


def test_scanned_fit_uses_weights(monkeypatch):
    monkeypatch.setattr(sources, "MAX_IN_MEMORY_BYTES", 0)
    options = ["--target", "y", "--model", "bayes", "--output", "scanned"]
    for extra, expected in ((["--weights", "w"], "yes"), (["--ignore", "w"], "no")):
        assert main(["fit", "train.csv", *options, *extra]) == 0
        assert sw.load("scanned").predict([{"x": 0}]).tolist() == [expected]


def test_unknown_positive_is_refused(capsys):
    assert main(["fit", "train.csv", "--target", "y", "--model", "tree", "--positive", "maybe"]) == 1
    assert "'maybe'" in capsys.readouterr().err


def test_nested_setting_is_refused(capsys):
    assert main(["fit", "train.csv", "--target", "y", "--set", "max_depth__x=1"]) == 1
    assert "no parameter 'max_depth__x'" in capsys.readouterr().err


def test_errors_name_flags(tmp_path, capsys):
    (tmp_path / "days.csv").write_text("day,y\n03/04/2026,1\n05/06/2026,2\n")
    assert main(["describe", "days.csv"]) == 1
    assert "Pass --day-first or --month-first." in capsys.readouterr().err


def test_output_keeps_every_row_and_value(tmp_path):
    columns = {
        "x": [0, None, 1],
        "seen": pa.array([1_773_482_400_123_456_789, None, 0], pa.timestamp("ns")),
        "key": pa.array([uuid.UUID(int=7).bytes, None, None], pa.uuid()),
        "serial": [2**60 + 1, None, 5],
    }
    parquet.write_table(pa.table(columns), "new.parquet")
    for output in ("out.xlsx", "out.jsonl"):
        assert (
            main(["predict", "model", "new.parquet", "--output", output, *(f"--keep={name}" for name in columns)]) == 0
        )
    expected = [0, "2026-03-14T10:00:00.123456789", str(uuid.UUID(int=7)), 2**60 + 1, "yes"]
    assert list(json.loads((tmp_path / "out.jsonl").read_text().splitlines()[0]).values()) == expected
    _, first, _, last = openpyxl.load_workbook("out.xlsx").active.rows
    assert [cell.value for cell in first] == [*expected[:3], str(2**60 + 1), "yes"]
    assert (last[-1].value, last[-1].data_type) == ("=no", "s")
