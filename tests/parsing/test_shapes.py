import random
from datetime import UTC, datetime, timedelta, timezone

import pyarrow as pa
import pytest

from sapwood.parsing.dates import find_zone_notations, parse_dates
from sapwood.parsing.numbers import parse_numbers

DATE_FORMATS = [
    *("%d/%m/%Y %H:%M", "%d/%m/%y %I:%M:%S %p", "%d.%m.%Y", "%Y/%m/%dT%H:%M:%S.%f%z", "%b %d, %Y", "%d%b%Y"),
    *("%a, %d %B %Y %H:%M:%S %z", "%Y-%m", "%B %Y"),
]


@pytest.mark.parametrize("text_type", [pa.string(), pa.large_string()])
def test_dates_of_many_shapes_match_strptime(text_type):
    rng, texts, expected = random.Random(0), [], []
    for date_format in rng.choices(DATE_FORMATS, k=2000):
        zone = timezone(timedelta(minutes=rng.choice([-330, 0, 60])))
        text = datetime.fromtimestamp(rng.uniform(1e6, 3e9), zone).strftime(date_format)
        parsed = datetime.strptime(text, date_format)
        texts.append(text.removeprefix("0") if rng.random() < 0.5 else text)
        expected.append(parsed.astimezone(UTC).replace(tzinfo=None) if parsed.tzinfo else parsed)
    assert parse_dates(pa.array(["skipped", None, *texts], text_type)[1:], True).to_pylist() == [None, *expected]


def test_a_shape_does_not_make_its_invalid_dates_valid():
    texts = ["29/02/2024 23:59", "29/02/2023 23:59", "01/13/2024 23:59", "01/01/2024 23:60", "2026-03", "4711-03"]
    texts += ["2026q4", "2026q5", "2026q0"]
    expected = [datetime(2024, 2, 29, 23, 59), *[None] * 3, datetime(2026, 3, 1), None, datetime(2026, 10, 1)]
    assert parse_dates(pa.array(texts), True).to_pylist() == [*expected, None, None]


def test_a_zero_offset_is_utc_though_it_has_the_shape_of_other_offsets():
    assert find_zone_notations(pa.array(["2026-03-14 09:30+00:00"])) == {"utc"}
    assert find_zone_notations(pa.array(["2026-03-14 09:30+00:00", "2026-03-14 09:30+01:00"])) == {"utc", "offset"}


def test_formatted_numbers_keep_their_own_digits():
    rng = random.Random(0)
    values = [round(rng.expovariate(1) * 10 ** rng.randrange(9), 2) for _ in range(2000)]
    templates = rng.choices([("${:,.2f}", 1), ("({:,.2f})", -1), ("{:.2f} %", 1), ("−{:,.2f} €", -1)], k=len(values))
    texts = [template.format(value) for (template, _), value in zip(templates, values, strict=True)]
    expected = [sign * value for (_, sign), value in zip(templates, values, strict=True)]
    parsed = parse_numbers(pa.array(["12", "$ -", "0,123", "10,123", None, "a1", *texts])[1:])
    assert parsed.to_pylist() == [0, None, 10_123, None, None, *expected]
