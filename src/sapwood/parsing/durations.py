"""Durations and times of day in text."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sapwood.runtime.types import FloatArray

SECONDS_PER_UNIT = {"days": 86_400, "hours": 3600, "minutes": 60, "seconds": 1}
TWELVE_HOUR_TIME = r"(?i)^(0?[1-9]|1[0-2])(:[0-5]\d){1,2}[ \x{202f}]?[ap]m$"
DURATIONS = (
    r"^(?:(?P<days>-?\d+) days?,? \+?)?(?P<hours>\d+):(?P<minutes>[0-5]\d):(?P<seconds>[0-5]\d(?:\.\d+)?)$",
    r"^P(?P<days>-?\d+)DT(?P<hours>\d+)H(?P<minutes>\d+)M(?P<seconds>\d+(?:\.\d+)?)S$",
    # Two fields must be a time of day: 59:30 may be hours and minutes, or minutes and seconds.
    r"^(?P<days>)(?P<hours>[01]?\d|2[0-4]):(?P<minutes>[0-5]\d)(?P<seconds>)$",
)


def parse_durations(texts: pa.Array) -> pa.Array:
    """Return seconds, with null for any text that is neither a duration nor a time of day.

    >>> parse_durations(pa.array(["1:30:00", "-1 days +23:59:00", "P0DT0H1M2.5S", "12:30 PM", "59:30"])).to_pylist()
    [5400.0, -60.0, 62.5, 45000.0, None]
    """
    seconds, afternoon_seconds = np.full(len(texts), np.nan), np.zeros(len(texts))
    if (has_suffix := pc.match_substring_regex(texts, TWELVE_HOUR_TIME).fill_null(False)).true_count:
        afternoon_seconds[pc.indices_nonzero(pc.ends_with(texts, "pm", ignore_case=True)).to_numpy()] = 12 * 3600
        times = pc.replace_substring_regex(pc.utf8_rtrim(texts, " \u202fAPMapm"), "^12:", "0:")
        texts = pc.if_else(has_suffix, times, texts)
    for pattern in DURATIONS:
        if len(indices := pc.indices_nonzero(pc.match_substring_regex(texts, pattern)).to_numpy()):
            fields = pc.extract_regex(texts.take(indices), pattern)
            seconds[indices] = sum(_parse_field(fields, name) * scale for name, scale in SECONDS_PER_UNIT.items())
    return pa.array(seconds + afternoon_seconds, from_pandas=True)


def _parse_field(fields: pa.StructArray, name: str) -> FloatArray:
    """An empty field is 0."""
    return pc.utf8_lpad(fields.field(name), 1, "0").cast(pa.float64()).to_numpy()
