"""Infer one format for each text column of a file, and revise it as blocks bring new evidence."""

import re
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sapwood.io.raw_table import Block, ColumnGroup, ParsedBlock, RawTable
from sapwood.io.total_rows import LABEL_AMONG_VALUES, mentions_totals
from sapwood.parsing import inference
from sapwood.parsing.dates import find_zone_notations, get_zone_unit
from sapwood.parsing.formats import ARROW_TYPES, ColumnFormat, TextFormat, match_pattern, trim_texts
from sapwood.parsing.frames import TEXT_TYPES, require_fitted_values
from sapwood.parsing.inference import MAX_SCALE_STEPS, SERIAL_DATE, FormatHints, InvalidValueError
from sapwood.parsing.numbers import AMBIGUOUS_NUMBER, parse_numbers
from sapwood.runtime.errors import SapwoodError, format_values
from sapwood.runtime.limits import MAX_VALUE_BYTES
from sapwood.runtime.types import BoolArray

SAMPLE_SIZE = 2000
STRING, NO_TEXTS, EMPTY_FORMAT = pa.string(), pa.nulls(0, pa.string()), ColumnFormat("empty")
DATE_NAME = re.compile(r"(?i)date|datum|day|fecha")
EXPONENT_CODE = r"^\d+[eE]\d+$"
NO_EVIDENCE = rf"{AMBIGUOUS_NUMBER}|^-?\d{{0,2}}$|^\D*$"  # Such a text cannot decide a decimal mark.
CONVENTION_NOTES = {
    "decimal comma": "Decimal commas in {}.",
    "day first": "The day comes first in {}.",
    "month first": "The month comes first in {}.",
}
MIXED_NOTE = "Read as categories, since words are mixed with their numbers: {}."
SERIAL_DATE_NOTE = "Read as numbers, though they may be a spreadsheet's dates: {}. If so, format them as dates."
TIME_NOTE = "Read as hours and minutes: {}. If they are minutes and seconds, write 3:45 as 0:03:45."


@dataclass
class TextColumn:
    """A column of text, and the format under which the texts so far are valid."""

    name: str
    hints: FormatHints
    may_be_text: bool = False  # Invalid values make it text, and are not an error.
    is_label: bool = False  # Its dates name categories, and so stay as they are written.
    may_label_totals: bool = False
    fitted_convention: str = ""
    zone_notations: set[str] = field(default_factory=set)  # Of all the timestamps so far.
    sample: pa.Array = field(default_factory=lambda: NO_TEXTS)  # The texts from which `format` was inferred.
    distinct_count: int = 0
    has_exponent_codes: bool = False  # It has texts such as 1E2 and no fractions, so later texts may collide.
    is_untyped: bool = False  # In a pipe: it has had no value yet, so its type may still change.
    format: ColumnFormat = EMPTY_FORMAT

    def update(self, texts: pa.Array, block: Block) -> None:
        """Infer the format again, from `texts` and `sample`."""
        texts = _cast_to_string(texts)
        sample = pa.concat_arrays([self.sample, texts]) if len(self.sample) else texts
        try:
            inferred = inference.infer_plain_format(sample, self.hints) or self._infer_format(sample)
        except InvalidValueError as error:
            if not self.may_be_text:
                raise self.build_error(error, texts, block) from None
            inferred = inference.create_text_format(sample, self.hints)
            self.hints = replace(self.hints, required_kind="text")
        if self._changes_labels(inferred, sample):
            inferred = inference.create_text_format(sample, self.hints)
        if inferred.ambiguous_text is None or inferred != self.format:
            self.sample = sample
        self.format = inferred
        has_no_fractions = inferred.kind == "number" and not (inferred.decimal or self.hints.required_kind)
        self.has_exponent_codes = has_no_fractions and bool(match_pattern(sample, EXPONENT_CODE).any())

    def _infer_format(self, sample: pa.Array) -> ColumnFormat:
        """The labels of totals do not count against a column of values."""
        histogram = sample.drop_null().value_counts()
        texts, counts, self.distinct_count = histogram.field(0), histogram.field(1).to_numpy(), len(histogram)
        if (is_total := self.find_total_labels(texts)).any():
            with suppress(InvalidValueError):
                inferred = inference.infer_format(texts.filter(~is_total), self.hints, counts[~is_total])
                if inferred.kind in ARROW_TYPES:
                    return inferred
        return inference.infer_format(texts, self.hints, counts)

    def _changes_labels(self, inferred: ColumnFormat, sample: pa.Array) -> bool:
        """Whether `inferred` rewrites categories, or merges codes: 1E2 and 100, or if categorical, 1.1 and 1.10."""
        is_categorical = self.is_label and self.may_be_text
        is_time = inferred.kind == "duration" and not match_pattern(sample, ":.*:|T").any()
        if (self.is_label and inferred.kind == "date") or (is_categorical and (inferred.suffix or is_time)):
            return True
        if self.hints.required_kind or inferred.kind != "number" or (inferred.is_conclusive and not is_categorical):
            return False
        texts = trim_texts(sample).unique()
        numbers = inferred.parse(texts)[0]
        texts, numbers = texts.filter(numbers.is_valid()), numbers.drop_null().to_numpy()
        _, inverse, counts = np.unique(numbers, return_inverse=True, return_counts=True)
        is_code = match_pattern(texts, EXPONENT_CODE) | (is_categorical & (numbers != np.floor(numbers)))
        return bool((is_code & (counts[inverse] > 1)).any())

    def find_total_labels(self, texts: pa.Array) -> BoolArray:
        if self.may_label_totals and mentions_totals(texts):
            return match_pattern(texts, LABEL_AMONG_VALUES)
        return np.zeros(len(texts), bool)

    def needs_update(self, texts: pa.Array, values: pa.Array) -> bool:
        """Whether `texts`, which are valid, could still change the format. `values` are those of its group."""
        if self.format.kind == "number" and (self.has_exponent_codes or (self.is_label and self.may_be_text)):
            return True
        if self.format.kind != "text":
            is_ambiguous = self.format.ambiguous_text is not None
            return is_ambiguous and not match_pattern(_cast_to_string(texts).drop_null(), NO_EVIDENCE).all()
        # A column that began with a few words, such as "unknown", may turn out to hold numbers.
        category_count = len(values.dictionary) if isinstance(values, pa.DictionaryArray) else 0
        has_grown = self.distinct_count <= MAX_SCALE_STEPS + 3 < category_count
        return has_grown and not self.hints.required_kind and not self.is_label

    def validate_convention(self, texts: pa.Array) -> None:
        """Unless an option sets the convention, the other rows must not change the value that a text has alone."""
        is_date = self.format.kind == "date"
        if (self.hints.day_first if is_date else self.hints.decimal) is None and self.format.ambiguous_text is None:
            day_option = "day_first" if self.format.day_first else "month_first"
            option = f"{day_option}=True" if is_date else f"decimal={self.format.decimal!r}"
            require_fitted_values(
                self.name, texts, self.format, self.fitted_convention, f"To confirm, pass `{option}`."
            )

    def get_text_format(self) -> TextFormat:
        text_format = self.format.text_format
        is_date = self.format.kind == "date" and self.zone_notations
        return text_format._replace(unit=get_zone_unit(self.zone_notations)) if is_date else text_format

    def get_note(self) -> str | None:
        """Return the template of a note, if the user should check this column's format."""
        kind, is_free = self.format.kind, not self.hints.required_kind
        may_be_mixed = kind == "text" and is_free and not self.may_be_text and self.distinct_count > MAX_SCALE_STEPS
        if may_be_mixed and inference.could_hold_values(self.sample):
            numbers = parse_numbers(self.sample.drop_null().unique())
            return MIXED_NOTE if 0 < numbers.null_count < len(numbers) / 2 else None
        if kind == "duration" and is_free and match_pattern(self.sample, r"^\s*\d:\d\d\s*$").any():
            return TIME_NOTE  # Programs pad the hour of a time of day, as in 03:45.
        may_be_dates = kind in ("integer", "number") and is_free and DATE_NAME.search(self.name)
        if may_be_dates and match_pattern(self.sample.drop_null(), f"^$|{SERIAL_DATE}").all():
            return SERIAL_DATE_NOTE
        return CONVENTION_NOTES.get(self.format.text_format.convention)

    def build_error(self, error: InvalidValueError, texts: pa.Array, block: Block) -> SapwoodError:
        index = pc.index(trim_texts(texts), error.text).as_py()
        location = f"row {block.row_numbers[index]}" if index >= 0 else "an earlier row"
        remedy = f"mark it missing with `missing={error.text[:60]!r}`"
        if not self.hints.required_kind:
            remedy += f", or read the column as categories with `categorical={self.name!r}`"
        return SapwoodError(f"{block.file}: {error.format_message(self.name, location, self.hints, remedy)}")


def _cast_to_string(column: pa.Array) -> pa.Array:
    return column if column.type == STRING else column.cast(STRING)


class BlockParser:
    """Parses the text columns of a file's blocks. The other columns keep the type that they have in the first."""

    def __init__(self, table: RawTable, columns: list[TextColumn], first: Block) -> None:
        self.names, self.separator, self.has_types = table.names, table.separator, table.has_types
        self.types = table.types or [column.type for column in first.columns]
        self.text_columns = {index: column for index, column in enumerate(columns) if self.types[index] in TEXT_TYPES}
        for index, column in self.text_columns.items():
            texts = first.columns[index]
            try:
                column.update(texts[:SAMPLE_SIZE] if len(first) > SAMPLE_SIZE else texts, first)
            except SapwoodError:  # A text that is invalid among a few rows may be a category among many.
                column.update(texts, first)

    def get_formats(self) -> list[ColumnFormat]:
        return [column.format for column in self.text_columns.values()]

    def parse(self, block: Block) -> ParsedBlock:
        """Columns of values that have equal formats are parsed as one array."""
        parsed, by_format = ParsedBlock(block, []), dict[tuple[ColumnFormat, int], list[int]]()
        for index, column in enumerate(block.columns):
            if index not in self.text_columns:
                parsed.groups.append(ColumnGroup([index], self._cast_column(column, index, block)))
            elif (column_format := self.text_columns[index].format).kind == "text":
                parsed.groups.append(ColumnGroup([index], self._encode_column(column_format, index, block)))
            else:  # A typed block may be a whole file, whose columns together would overflow 32-bit offsets.
                by_format.setdefault((column_format, index if self.has_types else 0), []).append(index)
        for (column_format, _), indices in by_format.items():
            columns = [_cast_to_string(block.columns[index]) for index in indices]
            values, invalid = column_format.parse(pa.concat_arrays(columns) if len(columns) > 1 else columns[0])
            parsed.groups.append(ColumnGroup(indices, values))
            for index, texts in zip(indices, columns, strict=True) if column_format.kind == "date" else ():
                self.text_columns[index].zone_notations.update(find_zone_notations(texts))
            members, rows = np.divmod(invalid, max(len(block), 1))
            for member in np.unique(members).tolist() if len(invalid) else ():
                own_rows = rows[slice(*members.searchsorted([member, member + 1]))]
                is_total = self.text_columns[indices[member]].find_total_labels(columns[member].take(own_rows))
                is_total &= column_format.kind in ARROW_TYPES
                parsed.total_rows.extend(own_rows[is_total].tolist())
                if not is_total.all():
                    parsed.invalid_rows[indices[member]] = int(own_rows[is_total.argmin()])
        return parsed

    def _cast_column(self, column: pa.Array, index: int, block: Block) -> pa.Array:
        try:
            return column if column.type == self.types[index] else column.cast(self.types[index])
        except pa.ArrowException:
            types = f"{column.type}, but {self.types[index]} in the first file"
            raise SapwoodError(f"{block.file}: Column {self.names[index]!r} holds {types}.") from None

    def _encode_column(self, column_format: ColumnFormat, index: int, block: Block) -> pa.DictionaryArray:
        column, text_type = block.columns[index], self.types[index]
        is_text = column.type in (text_type, pa.dictionary(pa.int32(), text_type))
        encoded = column_format.parse(column if is_text else column.cast(text_type))[0]
        if encoded.dictionary.get_total_buffer_size() > MAX_VALUE_BYTES:
            is_too_long = pc.greater(pc.binary_length(encoded.dictionary), MAX_VALUE_BYTES).take(encoded.indices)
            if is_too_long.true_count:
                raise SapwoodError(
                    f"{block.file}: The value of column {self.names[index]!r} in row "
                    f"{block.row_numbers[pc.index(is_too_long, True).as_py()]} is over the limit of 1 MB. Shorten it."
                )
        return encoded

    def validate(self, parsed: ParsedBlock) -> ParsedBlock:
        for index, row in sorted(parsed.invalid_rows.items()):
            column, texts = self.text_columns[index], _cast_to_string(parsed.block.columns[index])
            error = InvalidValueError(column.format.kind, trim_texts(texts)[row].as_py())
            raise column.build_error(error, texts, parsed.block)
        for index, column in self.text_columns.items():
            if column.fitted_convention:
                column.validate_convention(_cast_to_string(parsed.block.columns[index]))
        return parsed

    def update(self, parsed: ParsedBlock) -> bool:
        """Revise the formats from a parsed block, and return whether any changed."""
        formats = self.get_formats()
        for indices, values in parsed.groups:
            for index in indices if indices[0] in self.text_columns else ():
                column, texts = self.text_columns[index], parsed.block.columns[index]
                if index in parsed.invalid_rows or column.needs_update(texts, values):
                    column.update(texts, parsed.block)
        return self.get_formats() != formats

    def resolve_ambiguities(self, block: Block) -> None:
        """Apply the conventions of the conclusive columns to the ambiguous ones, or raise an error."""
        conclusive = [column_format for column_format in self.get_formats() if column_format.is_conclusive]
        decimals = {column_format.decimal for column_format in conclusive if column_format.kind != "date"}
        orders = {column_format.day_first for column_format in conclusive if column_format.kind == "date"}
        for column in self.text_columns.values():
            if (text := column.format.ambiguous_text) is None:
                continue
            hints = replace(
                column.hints,
                is_point_ambiguous=self.separator == ";" or "," in decimals,
                default_decimal=next(iter(decimals)) if len(decimals) == 1 else None,
                default_day_first=next(iter(orders)) if len(orders) == 1 else None,
            )
            column.hints = hints = inference.apply_fitted_convention(hints, column.fitted_convention, text)
            # Programs that write decimal commas use another separator.
            if self.separator == "," and "," in text and not (decimals or hints.default_decimal):
                column.hints = replace(hints, default_decimal=".")
            column.update(column.sample[:0], block)
            if (text := column.format.ambiguous_text) is None:
                continue
            if column.may_be_text:
                column.hints = replace(column.hints, required_kind="text")
                column.format = inference.create_text_format(column.sample, column.hints)
            elif column.format.kind == "date":
                raise SapwoodError(
                    f"{block.file}: In column {column.name!r}, {text!r} could have the day or the month first. "
                    "Pass `day_first=True` or `month_first=True`."
                )
            else:
                raise SapwoodError(
                    f"{block.file}: In column {column.name!r}, the mark in {text!r} could separate decimals or "
                    "thousands. Pass the decimal mark, as `decimal='.'` or `decimal=','`."
                )

    def freeze(self, first: Block) -> None:
        """Fix a pipe's formats from its `first` block, allowing for fractions, and for numbers in empty columns."""
        self.update(self.parse(first))
        self.resolve_ambiguities(first)
        has_commas = any(column_format.decimal == "," for column_format in self.get_formats())
        for column in self.text_columns.values():
            kind, hints = column.format.kind, column.hints
            column.is_untyped = kind == "empty" and not hints.required_kind
            if kind == "empty" and hints.required_kind == "date":
                column.format = replace(column.format, kind="date", day_first=hints.day_first)
            elif kind in ("empty", "number") or (kind == "integer" and not column.is_label):
                decimal = column.format.decimal or hints.decimal or ("," if has_commas else ".")
                column.format = replace(column.format, kind="number", decimal=decimal)

    def parse_and_widen(self, block: Block) -> ParsedBlock:
        """Parse a pipe's block, making the changes of type that alter no value that has been yielded.

        A column that was empty takes the type of its first values, and an integer target may get fractions.
        """
        parsed, formats = self.parse(block), self.get_formats()
        for index, column in self.text_columns.items():
            is_invalid = index in parsed.invalid_rows
            if is_invalid and column.is_untyped:
                column.update(block.columns[index], block)
                self.resolve_ambiguities(block)
            elif is_invalid and column.format.kind == "integer" and not column.may_be_text:
                column.format = replace(column.format, kind="number", decimal=column.hints.decimal or ".")
            if column.is_untyped:
                values = column.format.parse(_cast_to_string(block.columns[index]))[0]
                column.is_untyped = not is_invalid and values.null_count == len(block)
        return parsed if self.get_formats() == formats else self.parse(block)

    def get_notes(self) -> list[str]:
        names_by_note: dict[str | None, list[str]] = {}
        for column in self.text_columns.values():
            names_by_note.setdefault(column.get_note(), []).append(column.name)
        return [note.format(format_values(names, 4)) for note, names in names_by_note.items() if note]
