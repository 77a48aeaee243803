"""A stream's first rows. Too few rows cannot show that a value is an outlier, so they are tested again as more come."""

from typing import NamedTuple

import numpy as np

from sapwood.data.column_store import Code, ColumnStore
from sapwood.data.schema import Schema
from sapwood.runtime.arrays import require_array
from sapwood.runtime.types import FloatArray, IntArray

MAX_INITIAL_ROWS = 32


class InitialRows(NamedTuple):
    values: FloatArray  # Columns x rows. Categories are NaN.
    classes: IntArray
    weights: FloatArray

    @classmethod
    def from_rows(cls, schema: Schema, data: ColumnStore, classes: IntArray, weights: FloatArray | None) -> InitialRows:
        values = data.to_matrix()
        values[np.diff(schema.category_offsets) > 0] = np.nan
        return cls(values, classes.copy(), np.ones(data.n_rows) if weights is None else weights.copy())

    def extend(self, other: InitialRows) -> InitialRows:
        return InitialRows._make(np.concatenate(pair, axis=-1) for pair in zip(self, other, strict=True))

    def reindex(self, schema: Schema, new_schema: Schema, classes: IntArray) -> InitialRows:
        by_name, missing = dict(zip(schema.names, self.values, strict=True)), np.full(len(self.classes), np.nan)
        values = np.array([by_name.get(name, missing) for name in new_schema.names])
        values[np.diff(new_schema.category_offsets) > 0] = np.nan
        return InitialRows(values, classes[self.classes].astype(Code), self.weights)

    def validate(self, schema: Schema, n_classes: int) -> None:
        n_rows = min(max(self.classes.size, 1), MAX_INITIAL_ROWS)
        require_array(self.values, np.float64, (len(schema), n_rows))
        require_array(self.classes, Code, (n_rows,), (0, n_classes))
        require_array(self.weights, np.float64, (n_rows,), (0, np.inf))
        if not np.isnan(self.values[np.diff(schema.category_offsets) > 0]).all():
            raise ValueError("the initial rows hold a category")
