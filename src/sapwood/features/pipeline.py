"""The features that an ensemble splits on: the table's columns, and then one feature for each transform.

Attributions and gains belong to *source sets*, the distinct sets of columns that features read. Source set c is column
c alone, and the sets of several columns follow. Such a set's value is divided equally among its columns.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count

import numpy as np

from sapwood.data.column_store import ColumnStore
from sapwood.data.schema import Column, Schema
from sapwood.data.table import Table
from sapwood.features.base import FeatureTransform
from sapwood.features.opcodes import FIRST_SOURCE, MAX_SOURCE_COLUMNS, SOURCE_COUNT, fill_feature
from sapwood.features.text import TextFeature, compute_row_text_features, compute_text_features
from sapwood.runtime.arrays import compute_offsets, concatenate_arrays, require_array


@dataclass(frozen=True, eq=False)
class FeaturePipeline:
    """Feature c is column c, and feature `n_columns + t` is the output of `transforms[t]`."""

    is_column_categorical: np.ndarray
    transforms: tuple[FeatureTransform, ...] = ()

    @classmethod
    def from_schema(cls, schema: Schema) -> FeaturePipeline:
        return cls(np.array([column.is_categorical for column in schema.columns], bool))

    def __len__(self) -> int:
        return self.n_columns + len(self.transforms)

    @property
    def n_columns(self) -> int:
        return len(self.is_column_categorical)

    @cached_property
    def is_categorical(self) -> np.ndarray:
        """For each feature, whether it is split by category sets. Derived features are split by thresholds."""
        return np.append(self.is_column_categorical, np.zeros(len(self.transforms), bool))

    @property
    def uses_target(self) -> bool:
        return any(transform.uses_target for transform in self.transforms)

    def get_transform(self, feature: int) -> FeatureTransform | None:
        return self.transforms[feature - self.n_columns] if feature >= self.n_columns else None

    def get_source_columns(self, feature: int) -> tuple[int, ...]:
        transform = self.get_transform(feature)
        return transform.source_columns if transform else (int(feature),)

    def format_name(self, feature: int, get_column_name: Callable[[int], str]) -> str:
        names = [get_column_name(column) for column in self.get_source_columns(feature)]
        transform = self.get_transform(feature)
        return transform.format_name(names) if transform else names[0]

    def extend_schema(self, schema: Schema) -> Schema:
        """Return the schema of a store that has a column for each feature."""
        derived = (Column(self.format_name(i, schema.names.__getitem__)) for i in range(self.n_columns, len(self)))
        return replace(schema, columns=(*schema.columns, *derived)) if self.transforms else schema

    def append_transforms(self, transforms: Iterable[FeatureTransform]) -> FeaturePipeline:
        return replace(self, transforms=(*self.transforms, *transforms))

    def select_target_transforms(self) -> FeaturePipeline:
        return replace(self, transforms=tuple(each for each in self.transforms if each.uses_target))

    def drop_transforms(self) -> FeaturePipeline:
        """Return the pipeline for a store that already has a column for each feature."""
        return FeaturePipeline(self.is_categorical) if self.transforms else self

    def recode_categories(self, get_old_codes: Callable[[int], np.ndarray]) -> FeaturePipeline:
        return replace(self, transforms=tuple(each.recode_categories(get_old_codes) for each in self.transforms))

    def extend_categories(self, schema: Schema) -> FeaturePipeline:
        """Give the categories that `schema` has gained the features that they had while they were unseen."""
        return self.recode_categories(lambda column: np.arange(len(schema.columns[column].categories)))

    def validate(self, schema: Schema) -> None:
        """Raise ValueError unless kernels can safely compute the features of rows that `schema` encodes."""
        require_array(self.is_column_categorical, np.bool_, (len(schema),))
        expected = FeaturePipeline.from_schema(schema).is_column_categorical, np.diff(schema.category_offsets) > 0
        if (self.is_column_categorical != expected).any():
            raise ValueError("the categorical features are not the categorical columns")
        for transform in self.transforms:
            columns = transform.source_columns
            are_in_range = 0 < len(columns) <= MAX_SOURCE_COLUMNS and 0 <= min(columns) <= max(columns) < len(schema)
            if not are_in_range or not transform.is_valid_for(schema):
                raise ValueError(f"a {transform.kind} feature does not match its columns {columns}")

    @cached_property
    def text_features(self) -> list[TextFeature]:
        return [transform for transform in self.transforms if isinstance(transform, TextFeature)]

    def append_text_features(self, store: ColumnStore, n_threads: int = 1) -> ColumnStore:
        """Return what the kernels of `opcodes` read: a table's columns, and then one for each of `text_features`."""
        if not self.text_features:
            return store
        derived = compute_text_features(self.text_features, store.texts, n_threads)
        return ColumnStore([*store.columns, *derived], store.n_rows)

    def append_row_text_features(self, row: np.ndarray, strings: dict[int, str | None]) -> np.ndarray:
        """Like `append_text_features` for the result of `Schema.encode_text_row`."""
        return np.array([row[0].tolist() + compute_row_text_features(self.text_features, strings)])

    @cached_property
    def _sources(self) -> np.ndarray:
        """Features x MAX_SOURCE_COLUMNS. A feature with fewer source columns repeats the last one."""
        sources = np.arange(len(self)).repeat(MAX_SOURCE_COLUMNS).reshape(len(self), MAX_SOURCE_COLUMNS)
        for feature, transform in enumerate(self.transforms, self.n_columns):
            sources[feature] = np.take(transform.source_columns, range(MAX_SOURCE_COLUMNS), mode="clip")
        return sources

    @cached_property
    def compiled(self) -> tuple[np.ndarray, np.ndarray]:
        """The arrays `ops` and `parameters` that the kernels of `opcodes` take."""
        ops = np.zeros((len(self), FIRST_SOURCE + MAX_SOURCE_COLUMNS), np.int64)
        ops[:, SOURCE_COUNT], ops[:, FIRST_SOURCE:] = 1, self._sources
        compiled = [transform.compile_op() for transform in self.transforms]
        starts = compute_offsets([len(op.parameters) for op in compiled])
        derived_ops, text_columns = ops[self.n_columns :], count(self.n_columns)
        for index, (transform, op) in enumerate(zip(self.transforms, compiled, strict=True)):
            derived_ops[index, :FIRST_SOURCE] = op.opcode, *starts[index : index + 2], len(transform.source_columns)
            if isinstance(transform, TextFeature):
                derived_ops[index, FIRST_SOURCE:] = next(text_columns)
        return ops, concatenate_arrays([op.parameters for op in compiled], np.float64)

    def is_equivalent(self, other: FeaturePipeline) -> bool:
        """Return whether both pipelines compute the same features."""
        pairs = zip(self.compiled, other.compiled, strict=True)
        return self is other or all(np.array_equal(*pair, equal_nan=True) for pair in pairs)

    def compute_values(self, table: Table, feature: int) -> np.ndarray:
        if isinstance(transform := self.get_transform(feature), TextFeature):
            return compute_text_features([transform], table.store.texts)[0].astype(np.float64)
        return self._read_feature(table.store, feature)

    def _read_feature(self, store: ColumnStore, feature: int) -> np.ndarray:
        values = np.empty(store.n_rows)
        fill_feature(store.views, *self.compiled, feature, values)
        return values

    def transform(self, table: Table) -> ColumnStore:
        """Return a column for each feature, for rows that took no part in fitting the transforms."""
        if not self.transforms:
            return table.store
        store = self.append_text_features(table.store)
        derived = [self._read_feature(store, feature) for feature in range(self.n_columns, len(self))]
        return ColumnStore([*table.store.columns, *derived], len(table))

    def find_source_columns(self, features: np.ndarray) -> np.ndarray:
        """Return the sorted columns that any of `features` reads."""
        return np.unique(self._sources[np.unique(features)])

    def map_monotone_constraints(self, constraints: Mapping[int, int]) -> np.ndarray:
        """Return each feature's monotone constraint, given those of the columns."""
        signs = np.zeros(len(self), np.int64)
        signs[list(constraints)] = list(constraints.values())
        for feature, transform in enumerate(self.transforms, self.n_columns):
            if transform.preserves_order:
                signs[feature] = signs[transform.source_columns[0]]
            elif signs[list(transform.source_columns)].any():
                raise ValueError(f"A {transform.kind} feature cannot read a column with a monotone constraint.")
        return signs

    def map_interaction_groups(self, groups: Iterable[Collection[int]]) -> np.ndarray:
        """Return groups x features: whether the group has all of the feature's source columns."""
        sources = self._sources
        return np.array([np.isin(sources, [*group]).all(axis=1) for group in groups], bool).reshape(-1, len(self))

    @cached_property
    def _multi_column_sets(self) -> dict[frozenset[int], int]:
        column_sets = dict.fromkeys(frozenset(transform.source_columns) for transform in self.transforms)
        multi_column = (columns for columns in column_sets if len(columns) > 1)
        return {columns: index for index, columns in enumerate(multi_column, self.n_columns)}

    @property
    def n_source_sets(self) -> int:
        return self.n_columns + len(self._multi_column_sets)

    @cached_property
    def source_sets(self) -> np.ndarray:
        """The index of each feature's source set."""
        sources = (transform.source_columns for transform in self.transforms)
        derived = [self._multi_column_sets.get(frozenset(columns), columns[0]) for columns in sources]
        return concatenate_arrays([np.arange(self.n_columns), derived], np.int64)

    def divide_among_columns(self, values: np.ndarray) -> np.ndarray:
        """Convert rows x source sets x ... to rows x columns x ..., in place, with the same row sums."""
        for columns, index in self._multi_column_sets.items():
            values[:, list(columns)] += values[:, index, None] / len(columns)
        return np.ascontiguousarray(values[:, : self.n_columns])

    def sum_by_column(self, features: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return each column's total, where `values[i]` belongs to feature `features[i]`."""
        return self.divide_among_columns(
            np.bincount(self.source_sets[features], values, self.n_source_sets)[None] * 1.0
        )[0]

    def average_over_sources(self, column_values: np.ndarray) -> np.ndarray:
        """Return, for each feature, the mean of `column_values` over its source columns."""
        means = [column_values[list(columns)].mean() for columns in self._multi_column_sets]
        return np.append(column_values, means)[self.source_sets]
