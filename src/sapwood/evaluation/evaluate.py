"""Score a fitted model on labeled rows, or an unfitted one on a holdout split."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from sapwood.data import targets
from sapwood.data.adapters import ColumnKey, require_same_order
from sapwood.data.dataset import Dataset, get_target_columns
from sapwood.data.describe import decode_value, format_value
from sapwood.data.schema import Column
from sapwood.data.table import Table, TableLike
from sapwood.evaluation.anomalies import predict_labeled_rows
from sapwood.evaluation.display import WarningBlock, format_count
from sapwood.evaluation.external import ExternalModel, wrap_external_model
from sapwood.evaluation.result import Evaluation
from sapwood.metrics.base import LossFunction
from sapwood.metrics.builtin import list_metrics, resolve_metric
from sapwood.metrics.predictions import Predictions, get_weights
from sapwood.model.decision import make_decision_rule
from sapwood.model.inputs import encode_dataset, prepare_offsets
from sapwood.model.outputs import predict_dataset
from sapwood.model.protocols import Model, is_anomaly_detector, is_classifier, is_estimator, is_incremental
from sapwood.model.scoring_inputs import prepare_scoring_table
from sapwood.model.sklearn_bases import BaseEstimator
from sapwood.model.state import take_snapshot
from sapwood.runtime.errors import SapwoodError, format_values
from sapwood.validation.fingerprint import Overlap
from sapwood.validation.splits import describe_split, mark_held_out, mark_trainable

MAX_CATEGORY_SUBGROUPS, MAX_NUMERIC_SUBGROUPS, N_QUANTILE_BINS = 30, 12, 5
MIN_HOLDOUT_ROWS, HOLDOUT_FRACTION, HOLDOUT_SEED = 10, 0.2, 0
SUMMARY_METRICS = (
    "cost",
    "accuracy",
    "log_loss",
    "r2",
    "rmse",
    "pinball",
    "ndcg",
    "map",
    "mrr",
    "concordance",
    "integrated_brier",
)
MIN_RELIABLE_UNITS = 10


def evaluate(
    model: Model | BaseEstimator,
    data: TableLike,
    y: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    *,
    metric: str | LossFunction | None = None,
    by: ColumnKey | None = None,
    positive: Hashable = None,
    costs: Mapping[Hashable, float] | None = None,
    time: ColumnKey | None = None,
    groups: ColumnKey | None = None,
    confidence: float = 0.95,
    offset: ArrayLike | None = None,
) -> Evaluation:
    """Score a fitted model on labeled rows, with confidence intervals and a constant baseline.

    Parameters
    ----------
    model : estimator
        A fitted estimator of sapwood other than KMeans, or a classifier or regressor with scikit-learn's interface.
    data : table-like
        The rows to score.
    y, sample_weight, offset : array-like, optional
        As for `fit`. By default, the target is read from `data`.
    metric : str or callable, optional
        The primary metric: a built-in name, or a loss function `(y_true, y_pred, weights)`.
    by : str or int, optional
        A column whose subgroups are also scored separately.
    positive, costs : optional
        The positive class and the misclassification costs, by default the model's. They change no prediction.
    time, groups : str or int, optional
        A column within whose periods or groups errors may be correlated. By default, that of the table or the fit.
    confidence : float
        The confidence level of the intervals.

    Returns
    -------
    Evaluation

    Examples
    --------
    >>> from sapwood import TreeClassifier
    >>> model = TreeClassifier().fit({"height": [1, 2, 8, 9]}, ["shrub", "shrub", "tree", "tree"])
    >>> evaluate(model, {"height": [0, 3, 7, 4]}, ["shrub", "shrub", "tree", "tree"]).scores["accuracy"].value
    0.75
    """
    external = None if is_estimator(model) else wrap_external_model(model, data, y)
    model = cast(Model, external or take_snapshot(model))
    table = prepare_scoring_table(model, data, y, time, groups)
    if is_anomaly_detector(model):
        prepare_offsets(model, data, len(table), offset)
        dataset, predictions, labels = predict_labeled_rows(model, table, sample_weight, positive, costs)
        scored = ScoredRows(dataset, predictions, predictions.with_baseline())
        result = build_evaluation(model, scored, "new", by, confidence, metric, labels)  # No fit sees the labels.
        result.notes.extend(describe_excluded_rows(dataset.row_mask))
        return result
    dataset = prepare_scoring_dataset(model, table, sample_weight)
    offsets = prepare_offsets(model, data, len(dataset.row_mask), offset)
    if external:
        predictions = external.predict_dataset(dataset)
    else:
        predictions = predict_dataset(model, dataset, None if offsets is None else offsets[dataset.row_mask])
    scored = ScoredRows(dataset, predictions, predictions.with_baseline()).with_costs(model, positive, costs)
    result = build_evaluation(model, scored, check_training_overlap(model, dataset), by, confidence, metric)
    result.notes.extend(describe_excluded_rows(dataset.row_mask) + (external.notes if external else []))
    return result


@dataclass(frozen=True)
class ScoredRows:
    dataset: Dataset
    predictions: Predictions
    baseline_predictions: Predictions

    @property
    def n_rows(self) -> int:
        return len(self.predictions)

    @property
    def method(self) -> str:
        return describe_split(self.dataset.table)

    @property
    def scores(self) -> dict[str, float]:
        return _compute_summary(self.predictions)

    @property
    def baseline(self) -> dict[str, float]:
        return _compute_summary(self.baseline_predictions)

    def with_costs(self, model: Model, positive: Hashable, costs: Mapping[Hashable, float] | None) -> ScoredRows:
        """Score with another positive class or other costs. The predicted classes do not change."""
        if positive is None and costs is None:
            return self
        if not is_classifier(model):
            raise SapwoodError(f"`positive` and `costs` apply to classifiers, not to a {type(model).__name__}.")
        positive, rows = model.positive if positive is None else positive, self.predictions
        rule = make_decision_rule(model.classes_, positive, None, costs)
        index = rows.positive if positive is None else rule.positive
        matrix = rows.costs if costs is None else rule.costs
        pair = (replace(each, positive=index, costs=matrix) for each in (rows, self.baseline_predictions))
        return ScoredRows(self.dataset, *pair)


def _compute_summary(rows: Predictions) -> dict[str, float]:
    by_name = {metric.name: metric for metric in list_metrics(rows)}
    metrics = (by_name[name] for name in SUMMARY_METRICS if name in by_name)
    return {metric.label: metric.round_value(metric.compute(rows).value) for metric in metrics}


def score_holdout(model: Model, table: Table, sample_weight: ArrayLike | None = None) -> ScoredRows | None:
    """Fit `model` and the baseline on part of `table`, and predict the rest. Return None if it cannot be split."""
    require_same_order(table, sample_weight, "sample_weight")
    weights = targets.validate_weights(sample_weight, len(table))
    row_mask = targets.mark_usable_rows(get_target_columns(table), weights)
    table, weights = table if row_mask.all() else table.take(row_mask), None if weights is None else weights[row_mask]
    strata = targets.encode_labels(get_target_columns(table))[1] if is_classifier(model) else None
    if len(table) < MIN_HOLDOUT_ROWS:
        return None
    if not (is_test := mark_held_out(table, HOLDOUT_FRACTION, HOLDOUT_SEED, strata)).any():
        return None
    sides = mark_trainable(table, is_test), is_test
    train, test = ((table.take(rows), None, None if weights is None else weights[rows]) for rows in sides)
    model.fit(*train)
    test_set, train_set = encode_dataset(model, *test), encode_dataset(model, *train)
    predictions = predict_dataset(model, test_set)
    prior = replace(predictions, y_true=train_set.target, weights=get_weights(train_set)).compute_baseline_prediction()
    test_mask = row_mask.copy()
    test_mask[row_mask] = is_test
    return ScoredRows(replace(test_set, row_mask=test_mask), predictions, predictions.with_baseline(prior))


def prepare_scoring_dataset(model: Model, table: Table, sample_weight: ArrayLike | None) -> Dataset:
    dataset = encode_dataset(model, table, None, sample_weight)
    if is_classifier(model) and (dataset.target < 0).all():
        raise SapwoodError(
            f"No label in {table.targets[0]!r} is one of the classes {format_values(model.classes_.tolist())}. "
            "Check that it is the right column, formatted as it was at fit."
        )
    return dataset


def check_training_overlap(model: Model, dataset: Dataset) -> Overlap:
    if (fingerprint := model.footprint_) is None:
        return "unknown"
    overlap = fingerprint.check_overlap(dataset)
    return "unknown" if overlap == "new" and (is_incremental(model) or fingerprint.is_partial) else overlap


def build_evaluation(
    model: Model,
    scored: ScoredRows,
    overlap: Overlap,
    by: ColumnKey | None,
    confidence: float,
    metric: str | LossFunction | None = None,
    labels: list[Hashable] | None = None,
) -> Evaluation:
    """`labels` are the classes of the rows, for a model that has none of its own."""
    if not (isinstance(confidence, Real) and 0 < confidence < 1):
        raise SapwoodError(f"`confidence={confidence!r}` must be a number between 0 and 1, such as 0.95.")
    table, rows, baseline = scored.dataset.table, scored.predictions, scored.baseline_predictions
    estimator_class = type(model.model_ if isinstance(model, ExternalModel) else model)
    title = f"{estimator_class.__name__} of {format_values(model.target_names_ or table.targets)}"
    classes = model.classes_.tolist() if is_classifier(model) else labels
    has_custom_rule = is_classifier(model) and (model.threshold is not None or model.costs is not None)
    metrics = list_metrics(rows, resolve_metric(metric, rows))
    result, subgroups = Evaluation(title, rows, baseline, metrics, classes, overlap, confidence, has_custom_rule), {}
    if by is not None:
        by = table.source.names[table.source.get_column_index(by, "by")]
        for name, subset in _split_subgroups(table, by):
            subgroups[name] = replace(result, predictions=rows.take(subset), baseline_predictions=baseline.take(subset))
    notes: list[str] = []
    if classes is not None and (n_unknown := int(np.count_nonzero(rows.y_true < 0))):
        notes.append(WarningBlock(f"The model lacks the class of {format_count(n_unknown, 'row')}, counted as errors."))
    if table.n_unseen:
        notes.append(f"Unseen categories were treated as missing, in {format_count(table.n_unseen, 'value')}.")
    return replace(result, notes=notes + describe_units(table, rows), by=by, subgroups=subgroups)


def describe_excluded_rows(row_mask: np.ndarray) -> list[str]:
    count = int(np.count_nonzero(~row_mask))
    return [f"Excluded {format_count(count, 'row')} with a missing target or zero weight."] if count else []


def describe_units(table: Table, rows: Predictions) -> list[str]:
    if table.groups is None and table.time is None:
        return []
    unit, column = ("period", table.time) if table.groups is None else ("group", table.groups)
    count = int(np.count_nonzero(rows.unit_weight_fractions))
    caveat = " One is too few." if count == 1 else " With so few, it is approximate." * (count < MIN_RELIABLE_UNITS)
    return [f"Sampling error is estimated from {format_count(count, unit)} of {column!r}, not from rows.{caveat}"]


def _split_subgroups(table: Table, name: str) -> list[tuple[str, np.ndarray]]:
    """Return the name and row indices of each category, or of each quantile bin of a number with many values."""
    raw = {name: table.raw(name)}  # Encoded anew, so that a category unseen at fit is a subgroup too.
    encoded = Table(raw, categorical=name if name in (*table.categorical, table.groups) else None)
    encoded = encoded if encoded.decs else Table(raw, categorical=name)
    column, values = encoded.schema.columns[0], encoded.store.read_column(0)
    is_missing = np.isnan(values)
    distinct, counts = np.unique(values[~is_missing], return_counts=True)
    if column.is_categorical or len(distinct) <= MAX_NUMERIC_SUBGROUPS:
        shown = np.sort(distinct[np.argsort(-counts, kind="stable")[:MAX_CATEGORY_SUBGROUPS]])
        masks = [(_format_subgroup(decode_value(column, value)), values == value) for value in shown]
        masks.append((f"({len(distinct) - len(shown):,} others)", ~is_missing & ~np.isin(values, shown)))
    else:
        fractions = np.arange(1, N_QUANTILE_BINS) / N_QUANTILE_BINS
        edges = np.quantile(distinct, fractions, weights=counts, method="inverted_cdf")
        bins = np.where(is_missing, -1, np.searchsorted(edges, values))
        masks = [(_format_range(column, values[bins == i]), bins == i) for i in np.unique(bins[~is_missing])]
    return [(label, np.flatnonzero(mask)) for label, mask in [*masks, ("(missing)", is_missing)] if mask.any()]


def _format_subgroup(value: object) -> str:
    return value if isinstance(value, str) else f"{value:.15g}" if isinstance(value, float) else format_value(value)


def _format_range(column: Column, values: np.ndarray) -> str:
    low, high = (format_value(decode_value(column, value)) for value in (values.min(), values.max()))
    return low if low == high else f"{low} to {high}"
