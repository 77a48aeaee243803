"""Naive Bayes on numeric and categorical columns together."""

from dataclasses import dataclass, field, replace
from functools import reduce
from operator import add
from typing import Annotated, Literal, Self
from weakref import WeakKeyDictionary

import numpy as np
import scipy
from numpy.typing import ArrayLike

from sapwood.data.adapters import is_partitioned
from sapwood.data.column_store import Code
from sapwood.data.dataset import Dataset
from sapwood.data.group_stats import add_row
from sapwood.data.large_table import FitInputs
from sapwood.data.outliers import may_have_outlier
from sapwood.data.schema import Schema
from sapwood.data.table import TableLike
from sapwood.estimators.base import Classifier, CommonFields
from sapwood.estimators.incremental import Incremental, wrap_scalar_target
from sapwood.features.text import TextModel
from sapwood.model.inputs import encode_dataset, encode_rows, get_store, prepare_partitions
from sapwood.model.labels import find_class_indices, merge_classes
from sapwood.model.parameters import Count, Fraction, NonNegative, Range, check_changed_parameters
from sapwood.model.protocols import require_fitted
from sapwood.model.state import run_exclusively, run_on_draft, take_snapshot
from sapwood.naive_bayes.initial_rows import MAX_INITIAL_ROWS, InitialRows
from sapwood.naive_bayes.likelihood import (
    Likelihoods,
    Smoothing,
    compute_likelihoods,
    compute_log_likelihoods,
    compute_posteriors,
    compute_row_probabilities,
    create_text_models,
)
from sapwood.naive_bayes.outliers import GAUSSIAN_RULE
from sapwood.naive_bayes.statistics import ClassStatistics, Window, drop_empty_categories
from sapwood.naive_bayes.trace import PosteriorTrace, trace_posterior
from sapwood.naive_bayes.words import compute_text_likelihoods
from sapwood.runtime.errors import SapwoodError
from sapwood.runtime.types import BoolArray, FloatArray, IntArray
from sapwood.serialization.archive import convert_record
from sapwood.serialization.engine_records import ClassStatisticsRecord, FittedNaiveBayesRecord, WindowRecord
from sapwood.validation.splits import compute_training_order

MAX_ROW_KERNEL_COUNTS = 20_000  # The one-row kernel sums the category counts on every call.
_likelihood_cache: WeakKeyDictionary[ClassStatistics, tuple[Smoothing, Likelihoods, dict[int, TextModel]]] = (
    WeakKeyDictionary()
)


@dataclass(kw_only=True, eq=False, repr=False)
class NaiveBayes(Incremental, Classifier):
    """A class's prior times the likelihood of each value, skipping missing values. See docs/bayes.md.

    Parameters
    ----------
    k : float, default=1.0
        Laplace smoothing: a class's prior is (its rows + k) / (rows + k * classes).
    m : float, default=2.0
        The m-estimate: a category's likelihood is (count + m * prior) / (n + m).
    prior : {"symbol", "class", "laplace"}, default="symbol"
        The prior of the m-estimate: the category's fraction of all rows, or the class's prior. "laplace" replaces
        the m-estimate by plain Laplace smoothing: (count + k) / (n + k * categories).
    numeric : {"gaussian", "bins"}, default="gaussian"
        The likelihood of a numeric column: a normal density, or counts in bins of equal weight.
    n_bins : int, default=10
        The maximum number of bins of a column.
    $decay
    window : int, optional
        The number of latest rows that count. It excludes `decay`.

    Attributes
    ----------
    class_count_ : ndarray of shape (n_classes,)
        The total weight of each class.
    class_log_prior_ : ndarray of shape (n_classes,)
        The logarithm of each class's smoothed prior.
    text_models_ : dict
        The weights of the hashed n-grams of each column of free text, by column index.
    window_ : Window
        The statistics of each pane of the window.

    Examples
    --------
    >>> model = NaiveBayes().partial_fit({"leaf": "lobed", "height": 30}, "oak")
    >>> model = model.partial_fit({"leaf": "needle", "height": 45}, "pine")
    >>> model.predict({"leaf": "needle", "height": None}).tolist()
    ['pine']
    """

    family = "naive_bayes"
    _mutable_attributes = ("model_", "window_")

    k: NonNegative = 1.0
    m: NonNegative = 2.0
    prior: Literal["symbol", "class", "laplace"] = "symbol"
    numeric: Literal["gaussian", "bins"] = "gaussian"
    n_bins: Annotated[int, Range(at_least=2, at_most=256)] = 10
    decay: Fraction = 1.0
    window: Count | None = None

    model_: ClassStatistics = field(init=False)
    window_: Window = field(init=False)

    def forget(self, X: TableLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None) -> Self:
        """Subtract rows that were learned with these weights, and remove categories that no other row has.

        Parameters
        ----------
        $X
        $y
        $sample_weight

        Returns
        -------
        $self
        """
        self._require_uncalibrated("forget")
        return self._subtract_rows(X, wrap_scalar_target(y), sample_weight)

    def merge(self, other: NaiveBayes) -> Self:
        """Add the statistics of another model, as if its rows had been passed to this one.

        Parameters
        ----------
        other : NaiveBayes
            A model fitted with the same `numeric`. It is not changed.

        Returns
        -------
        $self
        """
        self._require_uncalibrated("merge")
        other = take_snapshot(other)  # Before locking, so that a.merge(b) and b.merge(a) cannot deadlock.
        return self._add_model(other)

    def predict_log_proba(self, X: TableLike) -> FloatArray:
        """Predict log probabilities, which stay exact where a probability rounds to 0.

        Parameters
        ----------
        $X

        Returns
        -------
        ndarray of shape (n_rows, n_classes)
        """
        if self.calibrator_ is not None:
            return np.log(self.predict_proba(X))
        store = get_store(encode_rows(self, X))
        return scipy.special.log_softmax(
            compute_posteriors(*self._get_models(), store, self._get_thread_count(), as_logs=True), 1
        )

    def evidence(self, X: TableLike) -> FloatArray:
        """Compute the log likelihood of each value under each class.

        Parameters
        ----------
        $X

        Returns
        -------
        ndarray of shape (n_rows, n_columns, n_classes)
            A missing value gives 0.
        """
        (likelihoods, text_models), store = self._get_models(), get_store(encode_rows(self, X))
        logs = compute_log_likelihoods(likelihoods, store, self._get_thread_count())
        for column, text_logs in compute_text_likelihoods(text_models, store, self._get_thread_count()).items():
            logs[:, column] = text_logs
        return logs

    def working(self, row: TableLike) -> PosteriorTrace:
        """Trace the computation of one row's posterior.

        Parameters
        ----------
        row : dict or table-like
            One row.

        Returns
        -------
        PosteriorTrace
            The prior, each column's counts and likelihood, the products and the smoothing. It prints as a table.
        """
        (likelihoods, text_models), store = self._get_models(), get_store(encode_rows(self, row))
        if store.n_rows != 1:
            raise SapwoodError(f"`working` takes one row, not {store.n_rows:,}.")
        classes = self.classes_.tolist()
        return trace_posterior(
            likelihoods, self.class_count_, self.schema_, classes, store, self._get_smoothing(), text_models
        )

    @property
    def class_count_(self) -> FloatArray:
        return self.model_.stats.sizes

    @property
    def class_log_prior_(self) -> FloatArray:
        return self._get_models()[0].log_priors

    @property
    def text_models_(self) -> dict[int, TextModel]:
        return self._get_models()[1]

    def _fit(self, inputs: FitInputs) -> None:
        """Count each partition where it is, and add up the counts."""
        dataset, spec = prepare_partitions(inputs, self._start_fit(), "fit")
        self._store_spec(dataset, replace(spec, schema=spec.schema.drop_category_words()))
        check_changed_parameters(self)
        empty = ClassStatistics.create_empty(self.schema_, len(self.classes_), self.numeric == "bins")
        n_threads, self.window_ = dataset.partitions.get_threads_per_partition(self._get_thread_count()), Window()

        def count_rows(part: Dataset) -> ClassStatistics:
            return empty.add_rows(part.schema, part.table.store, _get_class_codes(part), part.weights, n_threads)

        if self.window is None:
            self.model_ = reduce(add, dataset.partitions.collect(count_rows))
        elif isinstance(dataset, Dataset):
            order = None if dataset.table.time is None else compute_training_order(dataset.table, self._get_seed())
            self.model_ = self._slide_window(empty, self.window, dataset, order)
        else:
            raise SapwoodError("A window follows one stream of rows, not partitions. Use sapwood.stream.")

    def _predict_outputs(self, X: TableLike) -> FloatArray:
        rows, model = encode_rows(self, X), self.model_
        check_changed_parameters(self)
        # The one-row kernel rounds differently, so an array or a list takes the batch kernel at any length.
        if type(X) is dict and isinstance(rows, np.ndarray) and _fits_row_kernel(model):
            return compute_row_probabilities(model.stats, float(self.k), float(self.m), self.prior, rows)
        return compute_posteriors(*self._get_models(), get_store(rows), self._get_thread_count())

    @run_exclusively
    @run_on_draft
    def _subtract_rows(self, X: TableLike, y: ArrayLike | None, sample_weight: ArrayLike | None) -> Self:
        require_fitted(self)
        if self.decay < 1 or self.window_.panes:
            raise SapwoodError("Under decay or a window, rows cannot be forgotten exactly. Use one or the other.")
        dataset = encode_dataset(self, X, y, sample_weight)
        remainder, store, classes = None, dataset.table.store, _get_class_codes(dataset)
        if classes.min() >= 0 and not dataset.table.n_unseen:
            remainder = self.model_.remove_rows(self.schema_, store, classes, dataset.weights, self._get_thread_count())
        if remainder is None:
            raise SapwoodError("Some of these rows were never learned, or are forgotten already. Nothing was changed.")
        self.model_, self.schema_, is_renumbered = drop_empty_categories(remainder, self.schema_)
        self.footprint_ = self.footprint_ and self.footprint_.remove_rows(dataset, is_renumbered)
        self.drift_reference_ = None
        return self

    @run_exclusively
    @run_on_draft
    def _add_model(self, other: NaiveBayes) -> Self:
        require_fitted(self)
        require_fitted(other)
        if bool(self.model_.sketches) != bool(other.model_.sketches):
            raise SapwoodError("Only models that were fitted with the same `numeric` can be merged.")
        if self.window_.panes:
            raise SapwoodError("A model with a window follows one stream, so it cannot merge another model.")
        self._extend_model(self.schema_.merge(other.schema_), merge_classes(self.classes_, other.classes_))
        class_indices = find_class_indices(self.classes_, other.classes_)
        self.model_ += other.model_.reindex(other.schema_, self.schema_, class_indices, len(self.classes_))
        self.drift_reference_ = None
        return self

    def _start_stream(self, inputs: FitInputs) -> None:
        super()._start_stream(inputs)
        is_short = self.model_.stats.n_rows < MAX_INITIAL_ROWS and not is_partitioned(inputs.X)
        if is_short and self.window is None and not self.model_.sketches:
            dataset = encode_dataset(self, inputs.X, inputs.y, inputs.sample_weight)
            rows = InitialRows.from_rows(self.schema_, dataset.table.store, _get_class_codes(dataset), dataset.weights)
            self.model_ = replace(self.model_, initial_rows=rows)

    def _update(self, dataset: Dataset) -> None:
        if self.window is None:
            model = self.model_.apply_decay(self.decay ** len(dataset)) if self.decay < 1 else self.model_
            store, classes = dataset.table.store, _get_class_codes(dataset)
            self.model_ = model.add_rows(self.schema_, store, classes, dataset.weights, self._get_thread_count())
            self.window_ = Window()
        else:
            self.model_ = self._slide_window(self.model_, self.window, dataset, None)

    def _slide_window(
        self, model: ClassStatistics, window_size: int, dataset: Dataset, order: IntArray | None
    ) -> ClassStatistics:
        if self.decay < 1:
            raise SapwoodError("decay and window are mutually exclusive. Pass only one.")
        store, classes, weights = dataset.table.store, _get_class_codes(dataset), dataset.weights
        if order is not None:
            store, classes, weights = store.take(order), classes[order], None if weights is None else weights[order]
        self.window_ = Window(self.window_.panes)  # `slide` assigns to it, and the committed state shares it.
        return self.window_.slide(model, window_size, self.schema_, store, classes, weights)

    def _update_with_row(self, row: FloatArray, target: float) -> bool:
        model, panes = self.model_, self.window_.panes
        if (
            model.sketches
            or model.initial_rows
            or may_have_outlier(model.stats.moments, row, GAUSSIAN_RULE.fence_widths)
        ):
            return False
        if (self.window or panes) and (self.decay < 1 or not self.window_.has_capacity(self.window)):
            return False
        if model.outliers is not None and self.decay < 1:  # `add_row` would not decay them.
            return False
        if _likelihood_cache:
            _likelihood_cache.pop(model, None)
        if not panes:
            return add_row(model.stats, row, int(target), float(self.decay))
        try:
            return add_row(panes[-1].stats, row, int(target), 1.0) and add_row(model.stats, row, int(target), 1.0)
        except BaseException:  # Ctrl-C between the two calls.
            self.model_ = reduce(add, panes, ClassStatistics.create_empty(self.schema_, len(self.classes_), False))
            raise

    def _resize_model(self, schema: Schema, class_indices: IntArray, n_outputs: int) -> None:
        self.model_, *panes = (
            each.reindex(self.schema_, schema, class_indices, n_outputs) for each in (self.model_, *self.window_.panes)
        )
        self.window_ = Window(panes)

    def _get_smoothing(self) -> Smoothing:
        return Smoothing(self.k, self.m, self.prior, self.n_bins)

    def _get_models(self) -> tuple[Likelihoods, dict[int, TextModel]]:
        require_fitted(self)
        smoothing, cached = self._get_smoothing(), _likelihood_cache.get(self.model_)
        if cached is None or cached[0] != smoothing:
            check_changed_parameters(self)
            cached = _likelihood_cache[self.model_] = (
                smoothing,
                compute_likelihoods(self.model_, smoothing),
                create_text_models(self.model_, smoothing),
            )
        return cached[1:]

    def _encode_fitted(self, common: CommonFields) -> FittedNaiveBayesRecord:
        return FittedNaiveBayesRecord(
            *common, ClassStatisticsRecord.encode(self.model_), WindowRecord.encode(self.window_)
        )

    def _decode_fitted(self, fitted: object) -> FittedNaiveBayesRecord:
        record = convert_record(fitted, FittedNaiveBayesRecord)
        self.model_, self.window_ = record.model.decode(), record.window.decode()
        return record

    def _find_used_categories(self) -> BoolArray:
        stats, sizes = self.model_.stats, np.diff(self.schema_.category_offsets)
        return np.concatenate([stats.get_category_counts(index)[:size].any(axis=1) for index, size in enumerate(sizes)])

    def _check_loaded(self) -> None:
        for statistics in (self.model_, *self.window_.panes):
            statistics.validate(self.schema_, len(self.classes_))


def _fits_row_kernel(model: ClassStatistics) -> bool:
    return not model.sketches and model.outliers is None and model.stats.counts.size < MAX_ROW_KERNEL_COUNTS


def _get_class_codes(dataset: Dataset) -> IntArray:
    return np.require(dataset.target, Code, ["C", "W"])
