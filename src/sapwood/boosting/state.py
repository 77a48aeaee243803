"""The state of a running booster: records and arrays that its kernels share.

A booster has one score per *output*. Either each output gets its own tree each round, or all share one tree with a
value for each. That tree is grown on a *sketch*, a random projection of the outputs' derivatives. A *plane* is an
output or the sketch. A *shard* is a contiguous range of rows that one task processes.
"""

from typing import NamedTuple

import numpy as np

from sapwood.boosting.dataset import BinnedDataset
from sapwood.boosting.layout import BYTE_COUNTERS, COUNTER_STRIDE, DENSE, compute_histogram_size
from sapwood.boosting.problem import BoosterParams
from sapwood.runtime.arrays import allocate_aligned, allocate_lazily, round_up
from sapwood.runtime.simd import BLOCK_ROWS, LANES

NONE, UNLIMITED = -1, 2**62
PREFETCH_ROWS = 16
# The grower's requests, in the order of a round.
START, UPDATE_GRADIENTS, PACK_GRADIENTS, BUILD_HISTOGRAMS, APPLY_SPLITS, SUM_LEAVES, SUM_DIGITS, DONE = range(8)
# On a cluster, the kernel returns whenever results must be reduced across workers. Its *stage* is what comes next.
STANDALONE, TO_PLAN, TO_EXECUTE, TO_REDUCE, TO_SEARCH = range(5)
HISTOGRAM_BYTES = 1 << 29  # Open leaves keep their histograms, for subtraction, while they fit in this many bytes.
# Nodes are split in batches whose histograms about fill this many bytes of cache. Node indices depend on the batch
# size, so it must not depend on the machine.
BATCH_BYTES, MAX_BATCH_SIZE = 1 << 21, 32
NODE_BUFFER_SIZE = 1 << 13  # Python collects the finished trees when there are this many nodes.
RADIX = 256  # A quantile is selected one byte at a time.
# By default a leaf needs a hessian of 1, as in XGBoost. That would forbid every split of a tiny table and hide a
# rare class, so this fraction of the total hessian, or this number of rows, is also sufficient.
SUFFICIENT_HESSIAN_FRACTION, SUFFICIENT_ROWS = 0.01, 20
# The split sample approaches this many rows for each leaf. A quarter as many cost up to 0.5% of the test loss.
SAMPLE_ROWS_PER_LEAF = 32_000
MIN_VALUES_TO_SKIP_COLUMNS = 1_000_000  # A smaller table is fitted quickly anyway.
MAX_SAMPLE_FRACTION = 0.7  # A larger sample saves too little time.


def _define_record(integers: str, floats: str = "", *others: tuple[str, type, tuple[int]]) -> np.dtype:
    fields = [(name, np.int64) for name in integers.split()] + [(name, np.float64) for name in floats.split()]
    return np.dtype([*fields, *others])


# Constant during a fit. Penalties are in the units of the scaled target and the scaled weights.
SETTINGS = _define_record(
    "loss link has_quantile_leaves seed n_rows first_row n_outputs shares_trees max_depth max_leaves is_best_first "
    "min_leaf_rows columns_per_tree columns_per_node has_random_cuts batch_size n_iter_no_change scans_leaves "
    "n_skippable_columns",
    "learning_rate l1 l2 min_gain min_hessian min_hessian_fraction sufficient_rows subsample sample_fraction max_step "
    "exact_range",
)
# The grower's progress and its current request. The scores do not yet include `pending_tree`.
STATUS = _define_record(
    "request round last_round output plane first_node n_nodes n_leaves n_open n_free n_batch n_jobs tree_seed "
    "pending_tree pending_output digit best_round work stage node_buffer_size n_rejections",
    "loss_scale best_loss sample_fraction",
)
# The factors that convert a plane's gradients and hessians to integers: to sum their magnitudes, to pack them, and
# to sum them by leaf at full precision. `noise_gain` is the expected packed gain of a random split. Then the totals
# and maxima of their magnitudes, and the factors that convert them to a row's probability in the split sample.
SCALES = _define_record(
    "",
    "gradient_magnitude hessian_magnitude gradient hessian exact_gradient exact_hessian min_hessian noise_gain "
    "gradient_total square_total hessian_total max_gradient max_hessian gradient_probability hessian_probability "
    "explained_share",
)
# A split sends right the bins whose bits are set. A candidate's score and gain are in packed units.
SPLIT_INTEGERS, RIGHT_BINS = "column last_left_bin left_rows", ("right_bins", np.uint64, (4,))
CANDIDATE = _define_record(SPLIT_INTEGERS, "score gain", RIGHT_BINS)
NODE = _define_record(
    SPLIT_INTEGERS + " left parent depth key n_rows load is_wide slot is_last_split is_marked digits rank",
    "score gain lower_bound upper_bound",
    RIGHT_BINS,
)
# Build the histogram of `node`. Then, unless `sibling` is NONE, subtract it from the parent's to get the sibling's.
JOB = _define_record("node sibling n_parts")
TASK = _define_record("job block part")
# A shard's results. They are integer sums and float maxima, so the order of reduction does not matter.
REPORT = _define_record("n_sampled load training_loss test_loss", "max_loss", ("padding", np.int64, (3,)))
MAGNITUDES = _define_record("gradient_sum square_sum hessian_sum", "max_gradient max_hessian")
# The fields of a merge: the state of one block of one job's histogram, to which several threads may add. The block's
# columns are locked in stripes, each with its own cache line of fields. The first stripe counts the finished parts.
LOCK, N_ADDED, N_PARTS_DONE, LOAD, MERGE_FIELDS = 0, 1, 2, 3, 8
MAX_STRIPES = 8
# The fields of a span: the start and stop, in `Rows.order`, of a node's sampled rows and of its other rows.
SAMPLED, UNSAMPLED = 0, 2
# The fields of a node's exact sums, padded to a vector.
GRADIENT_SUM, HESSIAN_SUM, ROW_COUNT, SUM_FIELDS = 0, 1, 2, 4


class Rows(NamedTuple):
    """The per-row arrays, padded to whole vectors with rows of weight 0."""

    shard_starts: np.ndarray
    targets: np.ndarray  # Targets x rows. If the objective is not fused, each output's loss, gradient and hessian.
    weights: np.ndarray  # Negated for test rows.
    scores: np.ndarray  # Outputs x rows.
    best_scores: np.ndarray  # The scores at the best round so far, under early stopping.
    derivatives: np.ndarray  # Planes x rows x (gradient, hessian), weighted.
    packed: np.ndarray  # For the current tree; 0 if `subsample` or its weight excludes the row.
    order: np.ndarray  # Row indices grouped by node. Nodes of even depth use order[0], and the others order[1].
    leaves: np.ndarray  # The leaf that each row reached in the last tree.
    spans: np.ndarray  # Shards x nodes x 4.


class Reports(NamedTuple):
    """The results of a request. The first axis is the shard."""

    totals: np.ndarray
    magnitudes: np.ndarray  # Shards x planes.
    leaf_sums: np.ndarray  # Shards x values x nodes x SUM_FIELDS, in exact units.
    digit_weights: np.ndarray  # Shards x nodes x RADIX, for quantile leaves.


class Plan(NamedTuple):
    """What the grower writes and the shards read. Node indices are relative to `status.first_node`."""

    settings: np.ndarray
    status: np.ndarray
    loss_params: np.ndarray  # For each output.
    sketch_signs: np.ndarray  # Each output's factor in this round's sketch.
    scales: np.ndarray  # For each plane.
    nodes: np.ndarray  # The finished trees, then the current one.
    values: np.ndarray  # Values x nodes.
    batch: np.ndarray  # The nodes being split.
    jobs: np.ndarray
    tasks: np.ndarray
    tree_columns: np.ndarray  # Which columns the current tree may use. Histograms omit the others.
    allowed: np.ndarray  # (Job, side) x columns: which may be searched.
    monotone_constraints: np.ndarray  # For each column: 1, -1 or 0.


class Histograms(NamedTuple):
    """A histogram holds cumulative sums along each column's bins: packed, and for wide nodes unpacked too."""

    sums: np.ndarray  # (Packed, gradient, hessian) x slots x bins.
    merges: np.ndarray  # Jobs x blocks x stripes x MERGE_FIELDS.
    candidates: np.ndarray  # (Job, side) x blocks.


class GrowerState(NamedTuple):
    """What only the grower reads and writes."""

    open_leaves: np.ndarray
    free_slots: np.ndarray
    column_usage: np.ndarray  # Planes x columns.
    interaction_groups: np.ndarray  # Groups x columns. If there are groups, a branch's columns all belong to one.
    losses: np.ndarray  # Rounds x (training, test): weighted sums, before each round.


class Scratch(NamedTuple):
    """Temporary buffers. The first axis is the thread."""

    counters: np.ndarray  # All zero between tasks.
    predictions: np.ndarray
    cumulative: np.ndarray
    score_bounds: np.ndarray  # For each column, in the node being searched.
    densified_column: np.ndarray  # Shared: each shard expands a sparse column over its own rows.


class State(NamedTuple):
    rows: Rows
    reports: Reports
    plan: Plan
    histograms: Histograms
    grower: GrowerState
    scratch: Scratch


def compute_sample_fraction(params: BoosterParams, row_count: int, max_leaves: int) -> float:
    """Return the fraction of a tree's rows in its split sample, before `plan_split_sample` raises it."""
    fraction = 1 / (1 + row_count * params.subsample / max_leaves / SAMPLE_ROWS_PER_LEAF)
    # A sample overestimates gains, so it cannot enforce a minimum.
    return fraction if fraction <= MAX_SAMPLE_FRACTION and params.min_split_gain == 0 else 1.0


def count_skippable_columns(data: BinnedDataset, params: BoosterParams) -> int:
    """Return the number of dense columns, or 0 if usage would not show which of them are useful."""
    is_restricted = min(params.colsample_bytree, params.max_features) < 1 or len(data.interaction_groups) > 0
    n_dense = int(np.count_nonzero(data.layout.columns["default_bin"] == DENSE))
    is_small = n_dense * data.totals.n_rows[0] < MIN_VALUES_TO_SKIP_COLUMNS
    return 0 if is_small or is_restricted or params.splitter == "random" else n_dense


def create_settings(data: BinnedDataset, params: BoosterParams, n_iter_no_change: int = 0) -> np.ndarray:
    """Convert `params` to the engine's units, as an array of one SETTINGS record."""
    objective, (n_training, n_test) = data.objective, data.totals.n_rows
    possible_leaves = max(1, min(n_training // params.min_samples_leaf, 2 ** min(params.max_depth or 62, 62)))
    max_leaves = min(possible_leaves, params.max_leaf_nodes or UNLIMITED)
    batch_size = np.clip(BATCH_BYTES // (8 * compute_histogram_size(data.layout)), 1, min(MAX_BATCH_SIZE, max_leaves))
    columns_per_tree = max(1, round(params.colsample_bytree * len(data.layout.columns)))
    n_scores = round_up(n_training + n_test, LANES) * objective.n_outputs
    values = {
        "loss": objective.kernel_code,
        "link": objective.training_link,
        "has_quantile_leaves": objective.has_quantile_leaves,
        "seed": params.seed,
        "n_rows": n_training,
        "n_outputs": objective.n_outputs,
        "shares_trees": params.multi_strategy == "multi_output_tree" and objective.can_share_trees,
        "max_depth": params.max_depth or UNLIMITED,
        "max_leaves": max_leaves,
        "is_best_first": max_leaves < possible_leaves,
        "batch_size": 1 if max_leaves < possible_leaves else batch_size,
        "min_leaf_rows": params.min_samples_leaf,
        "columns_per_tree": columns_per_tree,
        "columns_per_node": max(1, round(params.max_features * columns_per_tree)),
        "n_skippable_columns": count_skippable_columns(data, params),
        "has_random_cuts": params.splitter == "random",
        "n_iter_no_change": n_iter_no_change,
        "learning_rate": params.learning_rate,
        "l1": params.l1_regularization / objective.gradient_unit,
        "l2": params.l2_regularization,
        "min_gain": params.min_split_gain / objective.gradient_unit / objective.gradient_unit,
        "min_hessian": 1.0 if params.min_child_weight is None else params.min_child_weight,
        "min_hessian_fraction": SUFFICIENT_HESSIAN_FRACTION if params.min_child_weight is None else UNLIMITED,
        "sufficient_rows": SUFFICIENT_ROWS if params.min_child_weight is None else UNLIMITED,
        "subsample": params.subsample,
        "sample_fraction": compute_sample_fraction(params, n_training, max_leaves),
        "max_step": objective.max_step,
        # The largest magnitude at which one value for each row and output can be summed in an int64.
        "exact_range": 2.0 ** min(50, 62 - n_scores.bit_length()),
    }
    settings = np.zeros(1, SETTINGS)
    for name, value in values.items():
        settings[name] = value
    return settings


def allocate_state(
    data: BinnedDataset, settings: np.ndarray, shard_starts: np.ndarray, n_rounds: int, n_threads: int
) -> State:
    layout, record = data.layout, settings[0]
    n_rows, n_shards, n_outputs = len(data.weights), len(shard_starts) - 1, int(record["n_outputs"])
    n_columns, n_blocks, n_bins = len(layout.columns), len(layout.blocks), compute_histogram_size(layout)
    n_planes, n_values = (n_outputs + 1, n_outputs) if record["shares_trees"] else (n_outputs, 1)
    n_leaves, n_jobs = int(record["max_leaves"]), 2 * int(record["batch_size"])
    n_nodes = round_up(2 * n_leaves, 4)
    n_slots = n_jobs + min(n_leaves, HISTOGRAM_BYTES // (3 * 8 * n_bins))
    has_sparse = not layout.blocks["row_bytes"].all()
    # External gradients are written to the targets, which boosters that run concurrently must not share.
    targets = data.targets if data.objective.is_fused else allocate_aligned((3 * n_outputs, n_rows), np.float32)
    return State(
        Rows(
            shard_starts,
            targets,
            data.weights,
            scores=allocate_aligned((n_outputs, n_rows), np.float64),
            best_scores=allocate_aligned((n_outputs, n_rows * (record["n_iter_no_change"] > 0)), np.float64),
            derivatives=allocate_aligned((n_planes, n_rows, 2), np.float32),
            packed=allocate_aligned(n_rows, np.int64),
            order=allocate_aligned((2, n_rows + PREFETCH_ROWS), np.uint32),
            leaves=allocate_aligned(n_rows, np.uint32),
            spans=allocate_aligned((n_shards, n_nodes, 4), np.int64),
        ),
        Reports(
            allocate_aligned(n_shards, REPORT),
            allocate_aligned((n_shards, round_up(n_planes, 8)), MAGNITUDES),
            allocate_aligned((n_shards, n_values, n_nodes, SUM_FIELDS), np.int64),
            allocate_aligned((n_shards, n_nodes * record["has_quantile_leaves"], RADIX), np.int64),
        ),
        Plan(
            settings,
            status=allocate_aligned(1, STATUS),
            loss_params=np.full(n_outputs, data.objective.loss_params, np.float64),
            sketch_signs=np.zeros(n_outputs),
            scales=np.zeros(n_planes, SCALES),
            nodes=allocate_lazily((2 * n_nodes + NODE_BUFFER_SIZE,), NODE),
            values=np.zeros((n_values, 2 * n_nodes + NODE_BUFFER_SIZE)),
            batch=np.zeros(n_leaves, np.int64),
            jobs=np.zeros(n_jobs, JOB),
            tasks=np.zeros(n_jobs * n_blocks * n_shards, TASK),
            tree_columns=np.ones(n_columns, bool),
            allowed=np.ones((2 * n_jobs, n_columns), bool),
            monotone_constraints=data.monotone_constraints,
        ),
        Histograms(
            allocate_lazily((3, n_slots, n_bins), np.int64),
            allocate_aligned((n_jobs, n_blocks, min(n_shards, MAX_STRIPES), MERGE_FIELDS), np.int64),
            allocate_aligned((2 * n_jobs, n_blocks), CANDIDATE),
        ),
        GrowerState(
            open_leaves=np.zeros(n_leaves, np.int64),
            free_slots=np.arange(n_slots),
            column_usage=np.zeros((n_planes, n_columns), np.int64),
            interaction_groups=data.interaction_groups,
            losses=np.zeros((n_rounds + 1, 2)),
        ),
        Scratch(
            counters=allocate_aligned((n_threads, BYTE_COUNTERS + n_bins), np.int64),
            predictions=allocate_aligned((n_threads, max(2, n_outputs), BLOCK_ROWS), np.float64),
            cumulative=allocate_aligned((n_threads, 7, COUNTER_STRIDE), np.float64),
            score_bounds=allocate_aligned((n_threads, round_up(n_columns, LANES)), np.float64),
            densified_column=allocate_aligned(n_rows * has_sparse, np.uint8),
        ),
    )
