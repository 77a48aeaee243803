"""sapwood fit"""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from sapwood.cli.options import ColumnOptions, Names, Settings, apply_settings, check_output
from sapwood.cli.terminal import print_result
from sapwood.runtime.errors import SapwoodError

if TYPE_CHECKING:
    import numpy as np

    from sapwood.data.table import Table
    from sapwood.estimators.base import Estimator

Model = Literal["boosting", "forest", "tree", "neighbors", "bayes"]
MAX_COLUMNS_SHOWN = 5
# The models that one machine can fit without holding the rows, and those that a cluster can fit.
OUT_OF_CORE_MODELS, DISTRIBUTED_MODELS = ("boosting", "bayes"), ("boosting", "bayes", "forest")
EVALUATION_SAMPLE_ROWS = 100_000


def fit(
    data: Path,
    /,
    *,
    target: str | None = None,
    maximize: Names = (),
    minimize: Names = (),
    output: Path | None = None,
    model: Model = "boosting",
    task: Literal["classification", "regression", "ranking"] | None = None,
    event: str | None = None,
    weights: str | None = None,
    positive: str | None = None,
    working: bool = False,
    effort: Literal["low", "medium", "high"] | None = None,
    device: Literal["cpu", "cuda"] | None = None,
    scheduler: str | None = None,
    settings: Settings = (),
    roles: ColumnOptions = ColumnOptions(),
) -> None:
    """Fit a model that predicts a column, show its held-out scores, and save it.

    Parameters
    ----------
    data
        The table to learn from.
    target
        The column to predict.
    maximize
        Instead of --target, a number that should be high. Repeat for more. The model learns each row's
        distance to the ideal, from 0 (the best of every objective) to 1.
    minimize
        Likewise, a number that should be low.
    output
        Where to save the model. Without it, nothing is saved.
    model
        The estimator family.
    task
        By default, text, booleans and a few repeated integers are classes. Ranking orders the rows within each of
        --groups, and is the default for a LIBSVM file with a qid.
    event
        For survival analysis, a column that is 1 if the duration in --target ended in an event, and 0 if censored.
    weights
        A column of row weights. It is not an input.
    positive
        The class of interest, to which a threshold and costs refer. It is saved with the model.
    working
        With --model tree, also print each column's best split and gain at each node.
    effort
        With --model boosting, how long to search for the best settings. The default is medium.
    device
        With --model boosting, where to train. cuda needs an NVIDIA GPU, and gives the same model as cpu.
    scheduler
        The address of a Dask scheduler. Its workers read the files, which they must all be able to see.
    settings
        A parameter of the estimator as NAME=VALUE, such as n_estimators=100. Repeat for more.
    """
    from sapwood.data.dataset import is_classification
    from sapwood.data.encoding import convert_to_numbers
    from sapwood.estimators.registry import ESTIMATOR_FAMILIES, import_estimator_class
    from sapwood.evaluation.leakage import find_target_leaks
    from sapwood.io.sources import is_large
    from sapwood.runtime.threads import resolve_thread_count
    from sapwood.trees.warmup import compile_shared_kernels

    has_objectives = bool(maximize or minimize)
    if has_objectives == (target is not None):
        raise SapwoodError("Give either --target COLUMN, or objectives with --maximize and --minimize.")
    if has_objectives and (task == "classification" or model == "bayes"):
        raise SapwoodError(
            "The distance to the ideal is a number, not a class. Drop --task, or choose another --model."
        )
    if event is not None and (task is not None or target is None):
        raise SapwoodError("--event selects survival analysis of --target. Drop --task, --maximize and --minimize.")
    if (event is not None or task == "ranking") and model != "boosting":
        raise SapwoodError(f"Ranking and survival analysis need --model boosting, not --model {model}.")
    targets = target if event is None or target is None else [target, event]
    task = task or ("regression" if has_objectives else None)
    if working and model != "tree":
        raise SapwoodError("--working shows how a tree chose its splits. Add --model tree.")
    boosting_params = {name: value for name, value in (("effort", effort), ("device", device)) if value}
    if boosting_params and model != "boosting":
        raise SapwoodError(f"--{min(boosting_params)} is for boosting, not for --model {model}. Drop one of them.")
    if scheduler is not None and (has_objectives or model not in DISTRIBUTED_MODELS):
        raise SapwoodError(f"--scheduler needs --target, and one of the models {', '.join(DISTRIBUTED_MODELS)}.")
    check_output(output, data)
    roles = replace(roles, ignore=(*roles.ignore, weights)) if weights else roles
    with ExitStack() as stack:
        if model in ("boosting", "forest", "tree"):  # Before reading, which also compiles.
            stack.enter_context(compile_shared_kernels(resolve_thread_count(None)))
        if scheduler is not None:
            from sapwood.distributed.client import connect_scheduler

            stack.enter_context(connect_scheduler(scheduler))
        rows: Any
        can_scan = model in OUT_OF_CORE_MODELS and not (has_objectives or event or task == "ranking")
        if scheduler is not None or (can_scan and is_large(data)):
            rows = roles.scan(data, targets, on_workers=scheduler is not None, weights=weights)
            table, n_rows = rows.sample(EVALUATION_SAMPLE_ROWS)
            table.notes = rows.notes
            if len(table) < n_rows:
                print_result(
                    f"The model learns from all {n_rows:,} rows. The figures below are for a fit to a sample of them."
                )
        else:
            rows = table = roles.read(data, targets, maximize=maximize, minimize=minimize)
        if table.groups and not (roles.groups or task or event) and model == "boosting":  # The file names queries.
            task = "ranking"
        has_classes = task == "classification" if task or event else is_classification(table)
        estimator_class = ESTIMATOR_FAMILIES[model].get_class(has_classes)
        if event or task == "ranking":
            estimator_class = import_estimator_class("BoostingSurvival" if event else "BoostingRanker")
        if estimator_class is None:
            raise SapwoodError(f"--model {model} predicts classes, but {target!r} holds numbers. Choose another.")
        presets = ESTIMATOR_FAMILIES[model].presets | boosting_params
        if positive is not None and not has_classes:
            raise SapwoodError("--positive names a class, but the target is numeric. Add --task classification.")
        presets |= {} if positive is None else {"positive": positive}
        sample_weight = convert_to_numbers(weights, table.raw(weights)) if weights else None
        estimator = apply_settings(estimator_class(**presets), settings)
        print_result(*_describe_task(table, estimator.task, is_inferred=task is None))
        print_result(*_describe_held_out_scores(estimator, table, sample_weight))
        print_result(*map(str, find_target_leaks(table, has_classes)))
        estimator.fit(rows, sample_weight=sample_weight if rows is table else None)
    if model == "tree":
        print_result(*estimator.to_text(working=working).split("\n"))
    if model == "boosting":
        print_result("Boosters:", *(f"  {line}" for line in estimator.describe().split("\n")))
    if main_columns := _format_main_columns(estimator):
        print_result(f"Main columns: {main_columns}")
    if output is None:
        print_result("The model was not saved. To keep it, add --output FILE.")
    else:
        estimator.save(output)
        print_result(f"Saved {output}, fitted on all rows.")


def _describe_task(table: Table, task: str, is_inferred: bool) -> list[str]:
    from sapwood.data.dataset import get_target_columns
    from sapwood.data.targets import mark_missing_targets

    n_missing = int(mark_missing_targets(get_target_columns(table)).sum())
    could_be_either = is_inferred and task == "classification" and table.holds_numbers(table.targets[0])
    return [
        *table.notes,
        *(["The distance to the ideal runs from 0, the best of every objective, to 1."] if table.objs else []),
        *([f"Excluded {n_missing:,} of {len(table):,} rows, which have no target."] if n_missing else []),
        f"{task.capitalize()} of {', '.join(map(repr, table.targets))} from {len(table) - n_missing:,} rows and "
        f"{len(table.schema):,} columns." + (" If that is wrong, add --task regression." * could_be_either),
    ]


def _describe_held_out_scores(estimator: Estimator, table: Table, sample_weight: np.ndarray | None) -> list[str]:
    from sapwood.evaluation.evaluate import score_holdout
    from sapwood.model.sklearn_bases import clone

    if (holdout := score_holdout(clone(estimator), table, sample_weight)) is None:
        return ["No held-out score: there are too few rows, times or groups to hold some out."]
    baseline_name = (
        "class rates" if "accuracy" in holdout.scores else "quantiles" if holdout.predictions.quantiles else "the mean"
    )
    baseline_name = {"ranking": "random order", "survival": "Kaplan-Meier"}.get(estimator.task, baseline_name)
    return [
        f"Scored on {holdout.n_rows:,} rows held out {holdout.method}:",
        *(
            f"  {label:24}" + "   ".join(f"{name} {score:<#8.4g}" for name, score in scores.items()).rstrip()
            for label, scores in (("this model", holdout.scores), (f"baseline ({baseline_name})", holdout.baseline))
        ),
    ]


def _format_main_columns(estimator: Estimator) -> str:
    importances = zip(getattr(estimator, "feature_importances_", ()), estimator.schema_.names, strict=False)
    largest = sorted(importances, key=lambda pair: -pair[0])[:MAX_COLUMNS_SHOWN]
    return ", ".join(f"{name} {importance:.0%}" for importance, name in largest if importance >= 0.005)
