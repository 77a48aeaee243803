"""One tree, from left to right: a box for each node, with the rule that leads to it and a chart of its rows.

Everything is measured in inches, so a larger tree makes a larger figure and never smaller text.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from sapwood.data.dataset import Dataset
from sapwood.data.describe import format_value
from sapwood.data.schema import Kind, Schema
from sapwood.data.table import TableLike
from sapwood.explain.tree_text import format_branch_rule, format_feature_name, format_node_prediction, require_tree
from sapwood.features.lookup import CategoryLookup
from sapwood.model.inputs import encode_dataset
from sapwood.model.outputs import get_value_sign
from sapwood.model.parameters import require_count
from sapwood.model.protocols import Model, is_anomaly_detector, is_boosting, is_classifier
from sapwood.plotting.charts import get_sign_color
from sapwood.plotting.figure import (
    COLORS,
    GRAY,
    Axes,
    Figure,
    add_caption,
    add_legend,
    create_figure,
    with_style,
    wrap_label,
)
from sapwood.runtime.errors import SapwoodError, require_extra
from sapwood.trees.ensemble import LEAF, Ensemble
from sapwood.trees.multiway import Branch, list_branches
from sapwood.trees.predict.packing import pack_trees
from sapwood.trees.predict.traversal import find_leaves

with require_extra("plot"):
    from matplotlib.patches import FancyBboxPatch, Patch, Rectangle

WIDTH, HEIGHT, X_SPACING, Y_SPACING, PADDING, CHART_HEIGHT = 2.0, 0.94, 0.3, 0.1, 0.07, 0.2
LINE_WIDTH, N_BINS, MAX_NODES, MAX_DEPTH = 29, 20, 255, 24


class _Box(NamedTuple):
    node: int
    rule: str
    x: float  # Of its top left corner. y grows downwards.
    y: float
    children: tuple[_Box, ...]


@with_style
def plot_tree(
    model: Model,
    X: TableLike | None = None,
    y: ArrayLike | None = None,
    *,
    tree: int = 0,
    max_depth: int = 3,
    ax: Axes | None = None,
) -> Figure:
    """Draw a tree down to `max_depth`, with each node's class fractions or its distribution.

    The distribution is that of the targets of `X` if it is given, and otherwise that of the node's leaves.
    """
    ensemble = require_tree(model, tree)
    require_count("max_depth", max_depth, minimum=0)
    boxes = _compute_layout(ensemble, model.schema_, tree, max_depth)
    width, height = max(box.x for box in boxes) + WIDTH, max(box.y for box in boxes) + HEIGHT
    figure, axes = create_figure(width + 0.2, height + 0.3, ax)
    axes.set(xlim=(-0.03, width + 0.03), ylim=(height + 0.03, -0.03))
    axes.set_axis_off()
    if is_classifier(model) and not is_boosting(model):
        _draw_class_fractions(axes, ensemble, boxes, model.classes_.tolist())
    else:
        dataset = None if X is None or is_boosting(model) or is_anomaly_detector(model) else encode_dataset(model, X, y)
        _draw_distributions(axes, model, ensemble, tree, boxes, dataset)
    for box in boxes:
        _draw_box(axes, model, ensemble, tree, box)
    return figure


def _compute_layout(ensemble: Ensemble, schema: Schema, tree: int, max_depth: int) -> list[_Box]:
    """Stack the terminal boxes vertically, and center each parent on its children."""
    root, boxes = ensemble.tree_starts[tree], list[_Box]()

    def add_box(node: int, rule: str, depth: int) -> _Box:
        if len(boxes) >= MAX_NODES or depth > MAX_DEPTH:
            raise SapwoodError(
                f"A plot is limited to {MAX_NODES} nodes and depth {MAX_DEPTH}. Lower `max_depth`, or use to_text()."
            )
        children: tuple[_Box, ...] = ()
        y = sum(not box.children for box in boxes) * (HEIGHT + Y_SPACING)
        if ensemble.feature[node] != LEAF and depth < max_depth:
            children = tuple(
                add_box(branch.child, _format_short_rule(ensemble, schema, branch), depth + 1)
                for branch in list_branches(ensemble, root, node)
            )
            y = (children[0].y + children[-1].y) / 2
        boxes.append(_Box(node, rule, depth * (WIDTH + X_SPACING), y, children))
        return boxes[-1]

    add_box(root, "all rows", 0)
    return boxes


def _format_short_rule(ensemble: Ensemble, schema: Schema, branch: Branch) -> str:
    """A long rule gives its column one line and its condition another, so that shortening never drops a "not"."""
    node, features = branch.split, ensemble.features
    feature = ensemble.feature[node]
    name = features.format_name(feature, lambda column: schema.columns[column].name)
    exact, rule = float(ensemble.threshold[node]), format_branch_rule(ensemble, schema, branch)
    transform = features.get_transform(feature)
    is_number = not isinstance(transform, CategoryLookup) if transform else schema.columns[feature].kind is Kind.NUMBER
    condition = rule.removeprefix(f"{format_feature_name(ensemble, schema, node)} ")
    if is_number and abs(exact) < 1e12:
        condition = condition.replace(repr(exact), f"{exact:.{max(6, len(str(int(abs(exact)))) + 3)}g}")
    wrapped = wrap_label(f"{name} {condition}", LINE_WIDTH)
    two_lines = "\n".join(wrap_label(part, LINE_WIDTH, 1) for part in (name, condition))
    elides_less = "…" in two_lines and "…" not in wrapped
    return wrapped if elides_less or "\n" not in wrapped else two_lines


def _draw_box(axes: Axes, model: Model, ensemble: Ensemble, tree: int, box: _Box) -> None:
    is_leaf, weight = ensemble.feature[box.node] == LEAF, ensemble.weight[box.node]
    frame: Any = {"facecolor": "#f3f3f3" if is_leaf else "white", "edgecolor": GRAY, "linewidth": 0.8, "zorder": 0}
    axes.add_artist(FancyBboxPatch((box.x, box.y), WIDTH, HEIGHT, "round,pad=0,rounding_size=0.05", **frame))
    left, small = box.x + PADDING, dict[str, Any](fontsize=7.5, in_layout=False)
    axes.text(left, box.y + 0.19, box.rule, va="center", fontsize=8, in_layout=False)
    axes.text(left, box.y + HEIGHT - 0.21, wrap_label(format_node_prediction(model, tree, box.node), 31, 1), **small)
    size = f"{weight:,.0f} row{'s' * int(weight != 1)}" if weight % 1 == 0 else f"weight {weight:.4g}"
    suffix = ", split further" * bool(not is_leaf and not box.children)
    axes.text(left, box.y + HEIGHT - 0.07, size + suffix, color="#666666", **small)
    for child in box.children:
        fraction = ensemble.weight[child.node] / (ensemble.weight[ensemble.tree_starts[tree]] or 1)
        xs = [box.x + WIDTH, *[child.x - X_SPACING / 2] * 2, child.x]
        ys = np.repeat([box.y, child.y], 2) + HEIGHT / 2
        axes.plot(xs, ys, color="#bbbbbb", linewidth=0.7 + 5 * fraction, solid_capstyle="butt", zorder=-1)


def _get_chart_origin(box: _Box) -> tuple[float, float]:
    """The bottom left of the space for a node's chart."""
    return box.x + PADDING, box.y + 0.37 + CHART_HEIGHT


def _draw_class_fractions(axes: Axes, ensemble: Ensemble, boxes: list[_Box], classes: list[object]) -> None:
    """The most frequent classes have colors, and the others are gray."""
    shown = np.sort(np.argsort(-ensemble.values[boxes[-1].node], kind="stable")[: len(COLORS)])
    colors = [*COLORS[: len(shown)], "#cccccc"]
    for box in boxes:
        (left, bottom), values = _get_chart_origin(box), ensemble.values[box.node]
        widths = np.append(values[shown], values.sum() - values[shown].sum()) / values.sum() * (WIDTH - 2 * PADDING)
        for start, width, fill in zip(left + np.cumsum(widths) - widths, widths, colors, strict=True):
            if width > 1e-6:
                axes.add_artist(Rectangle((start, bottom - 0.03), width, -0.14, facecolor=fill))
    names = [classes[index] for index in shown] + ["other classes"] * (len(classes) > len(shown))
    add_legend(axes, [Patch(color=fill) for fill in colors[: len(names)]], names)


def _draw_distributions(
    axes: Axes, model: Model, ensemble: Ensemble, tree: int, boxes: list[_Box], dataset: Dataset | None
) -> None:
    root, stop = ensemble.tree_starts[tree : tree + 2]
    is_boosted = is_boosting(model) or is_anomaly_detector(model)
    scale = get_value_sign(model) if is_boosted else ensemble.n_trees
    if dataset is None:
        nodes = root + np.flatnonzero(ensemble.feature[root:stop] == LEAF)
        values, weights = ensemble.values[nodes, 0] * scale, ensemble.weight[nodes]
    else:
        packed = pack_trees(ensemble)
        store = ensemble.features.append_text_features(dataset.table.store)
        nodes = find_leaves(packed._replace(trees=packed.trees[tree : tree + 1]), store, 1)[0]
        values, weights = dataset.target[:, 0], np.ones(len(nodes))
    low, high = np.quantile(values, [0.005, 0.995], weights=weights, method="inverted_cdf")
    bins = ((values - low) / ((high - low) or 1) * N_BINS).clip(0, N_BINS - 1).astype(int)
    counts = _count_by_node(ensemble, [box.node for box in boxes], nodes, bins, weights)
    for box, heights in zip(boxes, counts, strict=True):
        left, bottom = _get_chart_origin(box)
        edges = np.linspace(left, left + WIDTH - 2 * PADDING, N_BINS + 1)
        tops = bottom - heights / (heights.max() or 1) * CHART_HEIGHT
        fill = get_sign_color(is_boosted and ensemble.values[box.node, 0] * scale > 0)
        axes.stairs(tops, edges, baseline=bottom, fill=True, color=fill)
        axes.plot(edges[[0, -1]], [bottom, bottom], color=GRAY, linewidth=0.5)
    content = "its leaf values" if is_boosted else "its leaves' predictions" if dataset is None else "its rows' targets"
    caption = f"Each node's chart: {content}, from {format_value(float(low))} to {format_value(float(high))}"
    add_caption(axes, caption)


def _count_by_node(
    ensemble: Ensemble, shown: list[int], leaves: np.ndarray, bins: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return shown nodes x bins: the weight in each subtree, accumulated from the leaves upwards."""
    parents, slots = ensemble.compute_parents(), np.full(len(ensemble.feature), -1)
    slots[shown] = np.arange(len(shown))
    counts, nodes = np.zeros((len(shown) + 1, N_BINS)), leaves
    while len(nodes):
        np.add.at(counts, (slots[nodes], bins), weights)
        has_parent = parents[nodes] != nodes
        nodes, bins, weights = parents[nodes[has_parent]], bins[has_parent], weights[has_parent]
    return counts[:-1]
