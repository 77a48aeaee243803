"""The records of tree ensembles: their feature transforms, their nodes, and the estimators that hold them."""

from functools import partial
from typing import Literal, Self, get_args

import numpy as np
from msgspec import UNSET, UnsetType, field

from sapwood.boosting.conformal import ConformalIntervals
from sapwood.boosting.presets import Member
from sapwood.boosting.problem import BoosterParams
from sapwood.features.arithmetic import Arithmetic, Difference, Product, Ratio
from sapwood.features.calendar import CalendarPart
from sapwood.features.key_lookup import KeyDigit, KeyLookup, Statistic
from sapwood.features.lookup import CategoryRank, TargetStatistic
from sapwood.features.masking import MaskedRange
from sapwood.features.pipeline import FeaturePipeline
from sapwood.features.text import TextScore
from sapwood.features.time_zones import UTC_OFFSETS, UtcOffsets
from sapwood.metrics.survival_curves import StepCurve, SurvivalCurves, SurvivalLoss
from sapwood.objectives.links import Link
from sapwood.runtime.arrays import compute_offsets
from sapwood.serialization.packing import MAX_STORED_VALUES, PackedArray, pack_array, unpack_array
from sapwood.serialization.schema import FittedRecord, Record, get_member
from sapwood.serialization.text_records import TextLengthRecord, TextModelRecord, TextScoreRecord
from sapwood.trees.ensemble import LEAF, NO_SET, Ensemble

MIN_NODES_TO_PACK = 2048
LINKS = {
    Link.IDENTITY: "identity",
    Link.LOGISTIC: "logistic",
    Link.SOFTMAX: "softmax",
    Link.EXP: "exp",
    Link.CUMULATIVE_MAX: "cumulative_max",
}


class CalendarPartRecord(Record, tag_field="kind", tag="calendar_part"):
    column: int = field(name="column")
    part: Literal["month", "weekday", "hour", "day", "day_of_year", "year"] = field(name="part")
    transitions: tuple[int, ...] = field(name="transitions", default=UTC_OFFSETS.transitions)
    utc_offsets: tuple[int, ...] = field(name="utc_offsets", default=UTC_OFFSETS.offsets)

    @classmethod
    def encode(cls, transform: CalendarPart) -> Self:
        return cls(int(transform.column), transform.part, *transform.zone)

    def decode(self) -> CalendarPart:
        return CalendarPart(self.column, self.part, UtcOffsets(self.transitions, self.utc_offsets))


class CategoryRankRecord(Record, tag_field="kind", tag="category_rank"):
    column: int = field(name="column")
    values: np.ndarray = field(name="values")

    @classmethod
    def encode(cls, transform: CategoryRank | TargetStatistic) -> Self:
        return cls(int(transform.column), transform.values)

    def decode(self) -> CategoryRank | TargetStatistic:
        return CategoryRank(self.column, self.values)


class TargetStatisticRecord(CategoryRankRecord, tag="target_statistic"):
    def decode(self) -> TargetStatistic:
        return TargetStatistic(self.column, self.values)


class DifferenceRecord(Record, tag_field="kind", tag="difference"):
    left: int = field(name="left")
    right: int = field(name="right")

    @classmethod
    def encode(cls, transform: Arithmetic) -> Self:
        return cls(int(transform.left), int(transform.right))

    def decode(self) -> Arithmetic:
        return Difference(self.left, self.right)


class ProductRecord(DifferenceRecord, tag="product"):
    def decode(self) -> Product:
        return Product(self.left, self.right)


class RatioRecord(DifferenceRecord, tag="ratio"):
    def decode(self) -> Ratio:
        return Ratio(self.left, self.right)


class KeyLookupRecord(Record, tag_field="kind", tag="key_lookup"):
    digits: list[tuple[int, int, int, bool]] = field(name="digits")
    statistic: Statistic = field(name="statistic")
    key_deltas: np.ndarray = field(name="key_deltas")  # Differences between consecutive keys, which deflate well.
    values: np.ndarray = field(name="values")

    @classmethod
    def encode(cls, transform: KeyLookup) -> Self:
        return cls([*transform.digits], transform.statistic, np.diff(transform.keys, prepend=0), transform.values)

    def decode(self) -> KeyLookup:
        digits = tuple(KeyDigit(*digit) for digit in self.digits)
        return KeyLookup(digits, self.statistic, np.cumsum(self.key_deltas), self.values)


class MaskedRangeRecord(Record, tag_field="kind", tag="masked_range"):
    column: int = field(name="column")
    low: float = field(name="low")
    high: float = field(name="high")

    @classmethod
    def encode(cls, transform: MaskedRange) -> Self:
        return cls(transform.column, transform.low, transform.high)

    def decode(self) -> MaskedRange:
        return MaskedRange(self.column, self.low, self.high)


type TransformRecord = (
    CalendarPartRecord
    | CategoryRankRecord
    | TargetStatisticRecord
    | TextLengthRecord
    | TextScoreRecord
    | DifferenceRecord
    | ProductRecord
    | RatioRecord
    | KeyLookupRecord
    | MaskedRangeRecord
)

RECORD_TYPES = {record.__struct_config__.tag: record for record in get_args(TransformRecord.__value__)}


class FeaturesRecord(Record):
    is_column_categorical: np.ndarray = field(name="is_categorical")
    transforms: list[TransformRecord] = field(name="transforms")
    text_models: list[TextModelRecord] = field(name="text_models", default_factory=list)

    @classmethod
    def encode(cls, features: FeaturePipeline) -> Self:
        models = list(dict.fromkeys(each.model for each in features.transforms if isinstance(each, TextScore)))
        records = [
            TextScoreRecord.encode(each, models)
            if isinstance(each, TextScore)
            else RECORD_TYPES[each.kind].encode(each)
            for each in features.transforms
        ]
        return cls(features.is_column_categorical, records, list(map(TextModelRecord.encode, models)))

    def decode(self) -> FeaturePipeline:
        models = [record.decode() for record in self.text_models]
        transforms = (
            each.decode(models) if isinstance(each, TextScoreRecord) else each.decode() for each in self.transforms
        )
        return FeaturePipeline(self.is_column_categorical, tuple(transforms))


class NodesRecord(Record):
    """Every field for every node, as `Ensemble` has them."""

    feature: np.ndarray = field(name="feature")
    left: np.ndarray = field(name="left")
    threshold: np.ndarray = field(name="threshold")
    missing_go_left: np.ndarray = field(name="gaps_go_left")
    set_index: np.ndarray = field(name="level_set")
    values: np.ndarray = field(name="values")
    weight: np.ndarray = field(name="weight")
    gain: np.ndarray = field(name="gain")
    set_starts: np.ndarray = field(name="set_starts")
    set_categories: np.ndarray = field(name="set_levels")


class PackedNodesRecord(Record):
    """The nodes of an ensemble. The fields that only splits need have no entry for leaves."""

    width: int = field(name="width")
    feature: PackedArray = field(name="feature")
    values: PackedArray = field(name="values")
    weight: PackedArray = field(name="weight")
    left_deltas: PackedArray = field(name="left_steps")  # Differences between consecutive splits, which are small.
    threshold: PackedArray = field(name="threshold")
    missing_go_left: PackedArray = field(name="gaps_go_left")
    gain: PackedArray = field(name="gain")
    set_sizes: PackedArray = field(name="set_sizes")
    set_categories: PackedArray = field(name="set_levels")

    @classmethod
    def encode(cls, ensemble: Ensemble) -> Self:
        splits = np.flatnonzero(ensemble.feature != LEAF)
        pack = partial(pack_array, uses_dictionary=_should_dictionary_encode(ensemble))
        return cls(
            width=ensemble.values.shape[1],
            feature=pack(ensemble.feature),
            values=pack(ensemble.values),
            weight=pack(ensemble.weight),
            left_deltas=pack(np.diff(ensemble.left[splits], prepend=np.int32(0))),
            threshold=pack(ensemble.threshold[splits]),
            missing_go_left=pack(ensemble.missing_go_left[splits]),
            gain=pack(ensemble.gain[splits]),
            set_sizes=pack(np.diff(ensemble.set_starts)),
            set_categories=pack(ensemble.set_categories),
        )

    def unpack_nodes(self, node_count: int, features: FeaturePipeline) -> NodesRecord:
        feature = unpack_array(self.feature, node_count, np.int32)
        splits = np.flatnonzero(feature != LEAF)
        split_count = len(splits)

        def scatter_to_splits(values: np.ndarray) -> np.ndarray:
            per_node = np.zeros(node_count, values.dtype)
            per_node[splits] = values
            return per_node

        set_splits, set_index = splits[features.is_categorical[feature[splits]]], np.full(node_count, NO_SET, np.int32)
        set_index[set_splits] = np.arange(len(set_splits))
        set_starts = compute_offsets(unpack_array(self.set_sizes, len(set_splits), np.int64))
        return NodesRecord(
            feature=feature,
            left=scatter_to_splits(np.cumsum(unpack_array(self.left_deltas, split_count, np.int32), dtype=np.int32)),
            threshold=scatter_to_splits(unpack_array(self.threshold, split_count, np.float64)),
            missing_go_left=scatter_to_splits(unpack_array(self.missing_go_left, split_count, np.bool_)),
            set_index=set_index,
            values=unpack_array(self.values, node_count * self.width, np.float64).reshape(node_count, self.width),
            weight=unpack_array(self.weight, node_count, np.float64),
            gain=scatter_to_splits(unpack_array(self.gain, split_count, np.float64)),
            set_starts=set_starts,
            set_categories=unpack_array(self.set_categories, int(set_starts[-1]), np.int32),
        )


def _should_dictionary_encode(ensemble: Ensemble) -> bool:
    """A dictionary triples the time to save and load. Unless values repeat it saves little, so a file must be large."""
    if len(ensemble.feature) < MIN_NODES_TO_PACK:
        return False
    sample = ensemble.values.reshape(-1)[:MIN_NODES_TO_PACK]
    return ensemble.values.size > MAX_STORED_VALUES or 2 * len(np.unique(sample)) < len(sample)


class EnsembleRecord(Record, kw_only=True):
    """It has `packed_nodes`, or `nodes` if it is a small ensemble of format 1."""

    features: FeaturesRecord = field(name="features")
    base_score: np.ndarray = field(name="base")
    link: str = field(name="link")
    tree_starts: np.ndarray = field(name="tree_starts")
    tree_outputs: np.ndarray = field(name="tree_outputs")
    nodes: NodesRecord | UnsetType = field(name="nodes", default=UNSET)
    packed_nodes: PackedNodesRecord | UnsetType = field(name="$stored", default=UNSET)
    is_multiway: bool = field(name="is_multiway", default=False)

    @classmethod
    def encode(cls, ensemble: Ensemble) -> Self:
        return cls(
            features=FeaturesRecord.encode(ensemble.features),
            base_score=ensemble.base,
            link=LINKS[ensemble.link],
            tree_starts=ensemble.tree_starts,
            tree_outputs=ensemble.tree_outputs,
            packed_nodes=PackedNodesRecord.encode(ensemble),
            is_multiway=ensemble.is_multiway,
        )

    def decode(self) -> Ensemble:
        """The result must still pass `Ensemble.validate`."""
        features, nodes = self.features.decode(), self.nodes
        if self.packed_nodes is not UNSET:
            nodes = self.packed_nodes.unpack_nodes(int(self.tree_starts[-1]), features)
        if nodes is UNSET:
            raise ValueError("an ensemble has no nodes")
        return Ensemble(
            features=features,
            base=self.base_score,
            link=get_member(LINKS, self.link),
            tree_starts=self.tree_starts,
            tree_outputs=self.tree_outputs,
            feature=nodes.feature,
            left=nodes.left,
            threshold=nodes.threshold,
            missing_go_left=nodes.missing_go_left,
            category_set=nodes.set_index,
            values=nodes.values,
            weight=nodes.weight,
            gain=nodes.gain,
            set_starts=nodes.set_starts,
            set_categories=nodes.set_categories,
            is_multiway=self.is_multiway,
        )


class FittedTreeRecord(FittedRecord):
    model: EnsembleRecord = field(name="model_")
    ccp_alpha: float = field(name="ccp_alpha_")


class FittedForestRecord(FittedRecord):
    model: EnsembleRecord = field(name="model_")
    shrinkage: float = field(name="shrinkage_")


class FittedIsolationRecord(FittedRecord):
    model: EnsembleRecord = field(name="model_")
    offset: float = field(name="offset_")
    sample_size: int = field(name="max_samples_")


class BoosterParamsRecord(Record):
    learning_rate: float = field(name="learning_rate")
    max_depth: int | None = field(name="max_depth")
    max_leaf_nodes: int | None = field(name="max_leaf_nodes")
    min_samples_leaf: int = field(name="min_samples_leaf")
    min_child_weight: float | None = field(name="min_child_weight")
    l1_regularization: float = field(name="l1_regularization")
    l2_regularization: float = field(name="l2_regularization")
    min_split_gain: float = field(name="min_split_gain")
    subsample: float = field(name="subsample")
    colsample_bytree: float = field(name="colsample_bytree")
    max_features: float = field(name="max_features")
    splitter: str = field(name="splitter")
    multi_strategy: str = field(name="multi_strategy")
    seed: int = field(name="seed")

    @classmethod
    def encode(cls, params: BoosterParams) -> Self:
        return cls(
            learning_rate=params.learning_rate,
            max_depth=params.max_depth,
            max_leaf_nodes=params.max_leaf_nodes,
            min_samples_leaf=params.min_samples_leaf,
            min_child_weight=params.min_child_weight,
            l1_regularization=params.l1_regularization,
            l2_regularization=params.l2_regularization,
            min_split_gain=params.min_split_gain,
            subsample=params.subsample,
            colsample_bytree=params.colsample_bytree,
            max_features=params.max_features,
            splitter=params.splitter,
            multi_strategy=params.multi_strategy,
            seed=params.seed,
        )

    def decode(self) -> BoosterParams:
        return BoosterParams(
            learning_rate=self.learning_rate,
            max_depth=self.max_depth,
            max_leaf_nodes=self.max_leaf_nodes,
            min_samples_leaf=self.min_samples_leaf,
            min_child_weight=self.min_child_weight,
            l1_regularization=self.l1_regularization,
            l2_regularization=self.l2_regularization,
            min_split_gain=self.min_split_gain,
            subsample=self.subsample,
            colsample_bytree=self.colsample_bytree,
            max_features=self.max_features,
            splitter=self.splitter,
            multi_strategy=self.multi_strategy,
            seed=self.seed,
        )


class MemberRecord(Record):
    params: BoosterParamsRecord = field(name="options")
    has_linear_init: bool = field(name="starts_linear")
    round_count: int = field(name="n_rounds")
    blend_weight: float = field(name="share")
    training_losses: np.ndarray = field(name="training_losses")
    validation_losses: np.ndarray = field(name="held_out_losses")
    imported_from: str = field(name="imported_from", default="")

    @classmethod
    def encode(cls, member: Member) -> Self:
        return cls(
            params=BoosterParamsRecord.encode(member.params),
            has_linear_init=member.has_linear_init,
            round_count=member.n_rounds,
            blend_weight=member.blend_weight,
            training_losses=member.training_losses,
            validation_losses=member.held_out_losses,
            imported_from=member.imported_from,
        )

    def decode(self) -> Member:
        return Member(
            params=self.params.decode(),
            has_linear_init=self.has_linear_init,
            n_rounds=self.round_count,
            blend_weight=self.blend_weight,
            training_losses=self.training_losses,
            held_out_losses=self.validation_losses,
            imported_from=self.imported_from,
        )


class IntervalsRecord(Record):
    scale_model: EnsembleRecord = field(name="spread")
    residuals: np.ndarray = field(name="errors")

    @classmethod
    def encode(cls, intervals: ConformalIntervals) -> Self:
        return cls(scale_model=EnsembleRecord.encode(intervals.scale_model), residuals=intervals.errors)

    def decode(self) -> ConformalIntervals:
        return ConformalIntervals(scale_model=self.scale_model.decode(), errors=self.residuals)


class SurvivalRecord(Record):
    loss: SurvivalLoss
    times: np.ndarray
    hazards: np.ndarray

    @classmethod
    def encode(cls, curves: SurvivalCurves) -> Self:
        return cls(loss=curves.loss, times=curves.baseline.times, hazards=curves.baseline.hazards)

    def decode(self) -> SurvivalCurves:
        return SurvivalCurves(self.loss, StepCurve(self.times, self.hazards))


class FittedBoostingRecord(FittedRecord):
    model: EnsembleRecord = field(name="model_")
    members: list[MemberRecord] = field(name="members_")
    tree_rounds: np.ndarray = field(name="tree_rounds_")
    requires_offset: bool = field(name="needs_offset_")
    intervals: IntervalsRecord | None = field(name="intervals_", default=None)
    output_sign: Literal[1, -1] = field(name="output_sign_", default=1)
    survival: SurvivalRecord | None = None
