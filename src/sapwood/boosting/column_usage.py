"""Skipping the columns that recent trees have hardly used.

A column's *usage* is a decaying sum of its share of each tree that could use it. A split counts by the square root of
its gain, so that a few dominant splits do not hide the rest. Usage is an integer, since the order of nodes differs
between back ends.
"""

from math import sqrt

import numpy as np

from sapwood.boosting.state import NONE, GrowerState, Plan
from sapwood.runtime.jit import inlined, subroutine
from sapwood.runtime.types import Record

WARMUP_ROUNDS, REFRESH_ROUNDS = 6, 4  # The first rounds search every column, and then one round in this many does.
# Relative to the mean usage. At 0.8, interactions and rare flags are found late enough to raise the test loss.
MIN_USAGE = 0.6
MIN_LEAVES = 48  # Of the last tree. A smaller one has too few splits for every column that it could use well.
USAGE_DECAY = 0.8
USAGE_UNIT = 1 << 24


@subroutine
def select_columns(plan: Plan, grower: GrowerState) -> None:
    """Mark in `tree_columns` those that the next tree may use."""
    status, total = plan.status[0], 0
    usage, n_dense = grower.column_usage[status.plane], plan.settings[0].n_skippable_columns
    is_skipping = status.round >= WARMUP_ROUNDS and status.round % REFRESH_ROUNDS != 0 and status.n_leaves >= MIN_LEAVES
    for column in range(n_dense * is_skipping):
        total += usage[column]
    for column in range(len(plan.tree_columns)):
        plan.tree_columns[column] = column >= n_dense or usage[column] * n_dense >= MIN_USAGE * total


@inlined
def _get_gain(node: Record) -> float:
    return 0.0 if node.left == NONE else node.gain


@inlined
def _weigh_split(nodes: np.ndarray, index: int, max_gain: float) -> int:
    """In an interaction, a split with no gain of its own enables the gains of its children."""
    left = nodes[index].left
    gain = 0.0 if left == NONE else max(nodes[index].gain, _get_gain(nodes[left]) + _get_gain(nodes[left + 1]))
    return int(sqrt(gain / max_gain) * USAGE_UNIT)


@subroutine
def record_column_usage(plan: Plan, grower: GrowerState) -> None:
    status, max_gain, total = plan.status[0], 0.0, 0
    nodes, usage = plan.nodes[status.first_node :], grower.column_usage[status.plane]
    n_nodes = status.n_nodes if plan.settings[0].n_skippable_columns else 0
    for column in range(plan.settings[0].n_skippable_columns):
        if plan.tree_columns[column]:
            usage[column] = int(usage[column] * USAGE_DECAY)
    for index in range(n_nodes):
        max_gain = max(max_gain, _get_gain(nodes[index]))
    for index in range(n_nodes if max_gain else 0):
        total += _weigh_split(nodes, index, max_gain)
    for index in range(n_nodes if max_gain else 0):
        if nodes[index].left != NONE:
            usage[nodes[index].column] += _weigh_split(nodes, index, max_gain) * USAGE_UNIT // total
