"""Distinguish totals and subtotals from data, by their labels and their arithmetic.

A label alone is seldom conclusive, since Total is also a company. Nor is a sum, since 2 may follow 1 and 1. So each
number that is the sum of those above it scores by how improbable that is, and a labelled row needs a lower score.
"""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sapwood.data.adapters import fold_text
from sapwood.io.raw_table import ParsedBlock
from sapwood.parsing.buffers import convert_to_numpy, get_buffers, get_valid_mask
from sapwood.parsing.formats import SUBTOTAL_LABEL, TOTAL_LABEL, TOTAL_WORD, match_pattern
from sapwood.parsing.vector_numbers import load_word
from sapwood.runtime.errors import SapwoodError
from sapwood.runtime.intrinsics import load_from_address
from sapwood.runtime.jit import inlined, kernel, subroutine, unsigned
from sapwood.runtime.simd import LANES, absolute, load, maximum, reduce_max, reduce_sum, splat, where
from sapwood.runtime.types import BoolArray, FloatArray, IntArray

# Each TOTAL_WORD contains one of these.
TOTA, GESA, SUM_STEM = (int.from_bytes(stem, "little") for stem in (b"tota", b"gesa", b"sum"))
LOWER_CASE_BITS = 0x20202020
# Among numbers or dates, such a text can only be the label of a total.
LABEL_AMONG_VALUES = rf"(?i)^\s*(.*\d )?({TOTAL_WORD})( .*\d)?:?\s*$"
# Two patterns, since RE2 skips the middle of a text only if the whole pattern is anchored.
LABEL_PREFIX, LABEL_SUFFIX = rf"(?i)^({TOTAL_WORD})\b", rf"(?i)\b({TOTAL_WORD}):?$"

UNLABELLED, PARTIAL, LABELLED, CERTAIN = range(4)  # No label; "Total North"; "Total"; "Subtotal".
DATA, TOTAL_IF_LAST, TOTAL = range(3)
NEW_MAXIMUM_SCORE, MIN_LABELLED_SCORE, MIN_UNLABELLED_SCORE = 4, 4, 7
MIN_LEADING_TOTAL_TERMS, MIN_UNLABELLED_LEADING_SCORE = 3, 9
LABELLED_TOLERANCE, UNLABELLED_TOLERANCE = 1e-4, 1e-8  # Relative. Rounded figures do not add up exactly.

# A scope is the rows that a total may cover: since the last total, since the last total of totals, ..., or all rows.
# The statistics of scope 0 are current. The others hold only the rows before those of scope 0.
SCOPE_COUNT = 4
SUM, COUNT, MAXIMUM = range(3)
MAX_ROWS_IN_NOTE = 5


def mentions_totals(texts: pa.Array) -> bool:
    """Search all the bytes at once, so that nearly no column needs the patterns."""
    return _contains_total_stem(get_buffers(texts)[0])


@kernel
def _contains_total_stem(text: np.ndarray) -> bool:
    is_found, address = False, np.int64(text.ctypes.data)
    for index in range(len(text) - 3):
        letters = np.int32(load_from_address(address + index, np.int32) | LOWER_CASE_BITS)
        is_found |= (letters == TOTA) | (letters == GESA) | (letters & 0xFFFFFF == SUM_STEM)
    return is_found or (load_word(text, len(text) - 3) | LOWER_CASE_BITS) & 0xFFFFFF == SUM_STEM


def drop_totals(
    blocks: Iterable[ParsedBlock],
    categories: frozenset[str],
    notes: list[str],
    files_with_leading_total: set[str],
    can_reread: bool,
) -> Iterator[ParsedBlock]:
    """Yield rows as they arrive. Only one that adds up is buffered, to see if it is the last of its file.

    A total above its rows is detected at the end. Its file joins `files_with_leading_total`, and needs another pass.
    """
    skipped: list[int] = []
    totals: _RunningTotals | None = None
    for file, file_blocks in groupby(blocks, lambda parsed: parsed.block.file):
        pending, first_row = None, None
        if totals:
            _close_scope(totals.statistics, SCOPE_COUNT)
            totals.first_row = None
        for parsed in file_blocks:
            if first_row is None and len(parsed.block):
                first_row = int(parsed.block.row_numbers[0])
                if file in files_with_leading_total:
                    skipped, parsed = [*skipped, first_row], parsed[parsed.block.row_numbers != first_row]
            if pending is not None:
                yield pending
            totals = totals or _RunningTotals(len(parsed.block.columns), categories)
            classes, row_numbers = totals.classify_rows(parsed), parsed.block.row_numbers
            skipped += row_numbers[classes == TOTAL].tolist()
            pending = parsed[row_numbers == row_numbers[-1]] if TOTAL_IF_LAST in classes[-1:] else None
            yield parsed[classes == DATA] if classes.any() else parsed
        if pending is not None:
            skipped += pending.block.row_numbers.tolist()
        if totals and file not in files_with_leading_total and totals.has_leading_total():
            if not can_reread:
                raise SapwoodError(
                    f"{file}: Row {first_row} holds the sums of the others. Delete it, or pass `keep_totals=True`."
                )
            files_with_leading_total.add(file)
    if skipped:
        rest = f" and {len(skipped) - MAX_ROWS_IN_NOTE:,} more" if len(skipped) > MAX_ROWS_IN_NOTE else ""
        rows = f"{'rows' if skipped[1:] else 'row'} {', '.join(map(str, skipped[:MAX_ROWS_IN_NOTE]))}{rest}"
        notes.append(f"Skipped {rows}, for holding the sums of other rows. If that is wrong, pass `keep_totals=True`.")


class _Sums(NamedTuple):
    """The numeric columns of a block, and their statistics, which are brought up to date only when they are read."""

    numbers: FloatArray  # Columns x rows.
    columns: IntArray  # The index of each in the file, by which `statistics` and `previous_row` are indexed.
    added_counts: IntArray  # Of each, the number of the block's rows that `statistics` covers.
    statistics: FloatArray
    previous_row: FloatArray


class _RunningTotals:
    def __init__(self, column_count: int, categories: frozenset[str]) -> None:
        self.categories = categories  # Folded texts that a model knows as data.
        self.statistics, self.previous_row = np.zeros((SCOPE_COUNT, column_count, 3)), np.full(column_count, np.nan)
        self.has_values = np.zeros(column_count, bool)
        # A file's first row: its numbers, whether it has a label, and the statistics of the files before it.
        self.first_row: tuple[FloatArray, bool, FloatArray] | None = None

    def has_leading_total(self) -> bool:
        if self.first_row is None:
            return False
        row, has_label, earlier_files = self.first_row
        statistics = self.statistics[0] + self.statistics[-1] - earlier_files
        tolerance = (LABELLED_TOLERANCE if has_label else UNLABELLED_TOLERANCE) * abs(row)
        is_sum = (abs(statistics[:, SUM] - 2 * row) < tolerance) & (statistics[:, COUNT] > MIN_LEADING_TOTAL_TERMS)
        score = sum(_count_significant_digits(number) + NEW_MAXIMUM_SCORE for number in abs(row[is_sum]).tolist())
        is_mostly_sums = 2 * is_sum.sum() >= np.count_nonzero(row)  # Of hundreds of counts, a few match by chance.
        return is_mostly_sums and score >= (MIN_LABELLED_SCORE if has_label else MIN_UNLABELLED_LEADING_SCORE)

    def classify_rows(self, parsed: ParsedBlock) -> IntArray:
        row_count = len(parsed.block)
        classes, labels = np.zeros((2, row_count), np.int8)
        if row_count == 0:
            return classes
        has_missing, word_counts = np.zeros(row_count, bool), np.zeros(row_count, np.int64)
        numeric_columns, matrices, word_column_count = list[int](), [np.empty((0, row_count))], 0
        for indices, values in parsed.groups:
            is_valid = get_valid_mask(values) if values.null_count else np.ones(len(indices), bool)
            is_valid = is_valid.reshape(len(indices), -1)  # Without nulls, one column is broadcast.
            has_values = self.has_values[indices] = self.has_values[indices] | is_valid.any(axis=1)
            has_missing |= ~is_valid[has_values].all(axis=0)
            if values.type in (pa.int64(), pa.float64()):
                numeric_columns += indices
                matrices.append(convert_to_numpy(values).reshape(-1, row_count))
                continue
            word_counts += is_valid.sum(axis=0)
            word_column_count += int(has_values.sum())
            if pa.types.is_dictionary(values.type) and mentions_totals(values.dictionary):
                np.maximum(labels, self._classify_labels(values), out=labels)
        labels[parsed.total_rows] = CERTAIN
        numbers, columns = np.concatenate(matrices), np.array(numeric_columns, np.int64)
        if self.first_row is None:
            first_row = np.zeros(len(self.previous_row))
            first_row[columns] = np.nan_to_num(numbers[:, 0], posinf=0, neginf=0)
            self.first_row = first_row, bool(labels[0]), self.statistics[0] + self.statistics[-1]
        sums = _Sums(numbers, columns, np.zeros_like(columns), self.statistics, self.previous_row)
        _classify_rows(sums, labels, has_missing, word_counts, classes)
        is_unexplained = (labels == LABELLED) & (classes == DATA)
        if word_column_count > 1 and len(rows := parsed.block.row_numbers[is_unexplained & (word_counts == 1)]):
            raise SapwoodError(
                f"{parsed.block.file}: Row {rows[0]} is labelled as a total, but is not the sum of the rows above it. "
                "Delete it, or pass `keep_totals=True` if it is data."
            )
        return classes

    def _classify_labels(self, column: pa.DictionaryArray) -> IntArray:
        is_label = match_pattern(column.dictionary, LABEL_PREFIX) | match_pattern(column.dictionary, LABEL_SUFFIX)
        indices = np.flatnonzero(is_label)
        indices = indices[[fold_text(column.dictionary[index].as_py()) not in self.categories for index in indices]]
        texts, labels = column.dictionary.take(indices), np.zeros(len(column.dictionary) + 1, np.int8)
        matches = [match_pattern(texts, SUBTOTAL_LABEL), match_pattern(texts, TOTAL_LABEL)]
        labels[indices] = np.select(matches, [CERTAIN, LABELLED], PARTIAL)
        return labels.take(column.indices.fill_null(-1).to_numpy())


@kernel
def _classify_rows(
    sums: _Sums, labels: IntArray, has_missing: BoolArray, word_counts: IntArray, classes: IntArray
) -> None:
    has_closed_rows = _has_closed_rows(sums.statistics)
    for row in range(len(classes)):
        is_last, has_label, has_words = row == len(classes) - 1, labels[row] > 0, word_counts[row] > 0
        if not (has_label or has_missing[row] or is_last):
            continue
        row_class, closed_scope = DATA, 0
        for scope in range(SCOPE_COUNT if has_closed_rows else 1):  # Until a total, all scopes are equal.
            score, sum_count, mismatch_count, term_count = _score_row(sums, row, scope, has_label, is_last)
            if has_label:
                is_total = score - mismatch_count >= MIN_LABELLED_SCORE
            else:  # A group of one row is credible only after other groups.
                is_group = term_count > 1 or (sum_count > 0 and not has_words and has_closed_rows)
                is_total = bool(has_missing[row] and is_group) and score >= MIN_UNLABELLED_SCORE and not mismatch_count
            if is_total:
                row_class, closed_scope = TOTAL, scope
                break
            if mismatch_count and not has_label:  # A last row may have means beside its sums, if those are conclusive.
                if is_last and term_count >= 5 and score - mismatch_count > MIN_UNLABELLED_SCORE:
                    row_class = TOTAL_IF_LAST
                continue
            sparseness = has_missing[row] + (not has_words) + (word_counts[row] <= 1)
            has_evidence = sum_count > 1 or sparseness == 3 or score >= MIN_UNLABELLED_SCORE
            if is_last and term_count >= 3 and sparseness and has_evidence:
                row_class = TOTAL_IF_LAST
        classes[row] = TOTAL if labels[row] == CERTAIN else row_class
        if classes[row] == TOTAL:
            for index, column in enumerate(sums.columns):
                _add_rows(sums, index, row)
                sums.added_counts[index], sums.previous_row[column] = row + 1, sums.numbers[index, row]
            _close_scope(sums.statistics, closed_scope)
            has_closed_rows = _has_closed_rows(sums.statistics)
    for index in range(len(sums.columns)):
        _add_rows(sums, index, len(classes))


@subroutine
def _has_closed_rows(statistics: FloatArray) -> bool:
    for column in range(statistics.shape[1]):  # noqa: SIM110
        if statistics[-1, column, COUNT] > 0:
            return True
    return False


@subroutine
def _add_rows(sums: _Sums, index: int, stop: int) -> None:
    """Add the rows before `stop` to the statistics of scope 0 of one column."""
    start, numbers, column = sums.added_counts[index], sums.numbers[index], sums.columns[index]
    if start == stop:
        return
    vector_stop, total, count, largest = stop - (stop - start) % LANES, 0.0, 0.0, 0.0
    if vector_stop > start:
        totals, counts, maxima = splat(0.0, LANES), splat(0.0, LANES), splat(0.0, LANES)
        for row in range(start, vector_stop, LANES):
            vector = load(numbers, row, LANES)
            is_term = absolute(vector) > 0  # False for NaN.
            totals, counts = totals + where(is_term, vector, 0.0), counts + where(is_term, splat(1.0, LANES), 0.0)
            maxima = maximum(absolute(vector), maxima)
        total, count, largest = reduce_sum(totals), reduce_sum(counts), reduce_max(maxima)
    for row in range(vector_stop, stop):
        number = numbers[unsigned(row)]
        number = number if number == number else 0.0
        total, count, largest = total + number, count + (number != 0), max(largest, abs(number))
    statistics = sums.statistics[0, column]
    statistics[SUM], statistics[COUNT] = statistics[SUM] + total, statistics[COUNT] + count
    statistics[MAXIMUM] = max(statistics[MAXIMUM], largest)
    sums.added_counts[index], sums.previous_row[column] = stop, numbers[stop - 1]


@inlined
def _score_row(sums: _Sums, row: int, scope: int, has_label: bool, is_last: bool) -> tuple[int, int, int, int]:
    """Return the score, how many of the row's numbers are sums and are not, and the most terms of any sum."""
    score = sum_count = mismatch_count = term_count = 0
    statistics, previous_row = sums.statistics, sums.previous_row
    for index, column in enumerate(sums.columns):
        number, total, count, largest = sums.numbers[index, row], 0.0, 0, 0.0
        if number != number:
            continue
        _add_rows(sums, index, row)
        for part in range(0, scope + 1, max(scope, 1)):
            total, count = total + statistics[part, column, SUM], count + int(statistics[part, column, COUNT])
            largest = max(largest, statistics[part, column, MAXIMUM])
        tolerance = (LABELLED_TOLERANCE if has_label else UNLABELLED_TOLERANCE) * abs(number)
        if abs(number - total) < tolerance:
            score += _count_significant_digits(abs(number)) + NEW_MAXIMUM_SCORE * (abs(number) > largest + tolerance)
            sum_count, term_count = sum_count + 1, max(term_count, count)
        # The row of a total may also repeat its group's key, or continue the row numbers.
        elif abs(number - total) > 0 and number != previous_row[column] and number != previous_row[column] + 1:
            if not (has_label or is_last):
                return 0, 0, 1, 0
            mismatch_count += 1
    return score, sum_count, mismatch_count, term_count


@subroutine
def _count_significant_digits(number: float) -> int:
    """Count up to six."""
    digits, count = round(number / 10.0 ** (np.floor(np.log10(number)) - 5)), 6
    while count > 1 and digits % 10 == 0:
        digits, count = digits // 10, count - 1
    return count


@subroutine
def _close_scope(statistics: FloatArray, scope: int) -> None:
    """Reset `scope` and those within it. The last scope is never reset."""
    for index in range(SCOPE_COUNT - 1, -1, -1):
        for column in range(statistics.shape[1]):
            target, current = statistics[index, column], statistics[0, column]
            if index > min(scope, SCOPE_COUNT - 2):
                target[SUM], target[COUNT] = target[SUM] + current[SUM], target[COUNT] + current[COUNT]
                target[MAXIMUM] = max(target[MAXIMUM], current[MAXIMUM])
            else:
                target[SUM] = target[COUNT] = target[MAXIMUM] = 0.0
