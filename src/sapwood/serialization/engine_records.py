"""The records of Naive Bayes, nearest neighbors, k-means and Hoeffding trees."""

from typing import Self

import numpy as np
from msgspec import field

from sapwood.cluster.selection import Candidate, ClusterSelection
from sapwood.hoeffding.state import TreeArrays
from sapwood.naive_bayes.initial_rows import InitialRows
from sapwood.naive_bayes.sketch import Sketch
from sapwood.naive_bayes.statistics import ClassStatistics, Window
from sapwood.naive_bayes.words import WordCounts
from sapwood.neighbors.distance import MetricSpace
from sapwood.neighbors.search import NeighborTargets
from sapwood.neighbors.voting import VotingRule
from sapwood.serialization.ensemble_records import FeaturesRecord
from sapwood.serialization.schema import FittedRecord, GroupStatsRecord, Record


class SketchRecord(Record):
    upper_bounds: np.ndarray = field(name="tops")
    counts: np.ndarray = field(name="counts")
    is_fixed: bool = field(name="is_fixed")

    @classmethod
    def encode(cls, sketch: Sketch) -> Self:
        return cls(upper_bounds=sketch.upper_edges, counts=sketch.counts, is_fixed=sketch.is_fixed)

    def decode(self) -> Sketch:
        return Sketch(upper_edges=self.upper_bounds, counts=self.counts, is_fixed=self.is_fixed)


class WordCountsRecord(Record):
    column: int = field(name="column")
    keys: np.ndarray = field(name="keys")
    counts: np.ndarray = field(name="counts")


class InitialRowsRecord(Record):
    values: np.ndarray = field(name="values")
    classes: np.ndarray = field(name="classes")
    weights: np.ndarray = field(name="weights")

    def decode(self) -> InitialRows:
        return InitialRows(self.values, self.classes, self.weights)


class ClassStatisticsRecord(Record):
    stats: GroupStatsRecord = field(name="tallies")
    sketches: list[SketchRecord] = field(name="sketches")
    outliers: GroupStatsRecord | None = field(name="outliers", default=None)
    words: list[WordCountsRecord] = field(name="words", default_factory=list)
    initial_rows: InitialRowsRecord | None = field(name="initial_rows", default=None)

    @classmethod
    def encode(cls, counts: ClassStatistics) -> Self:
        return cls(
            stats=GroupStatsRecord.encode(counts.stats),
            sketches=list(map(SketchRecord.encode, counts.sketches)),
            outliers=GroupStatsRecord.encode(counts.outliers) if counts.outliers else None,
            words=[WordCountsRecord(column, each.keys, each.counts) for column, each in counts.words.items()],
            initial_rows=InitialRowsRecord(*counts.initial_rows) if counts.initial_rows else None,
        )

    def decode(self) -> ClassStatistics:
        return ClassStatistics(
            stats=self.stats.decode(),
            sketches=[record.decode() for record in self.sketches],
            outliers=self.outliers.decode() if self.outliers else None,
            words={each.column: WordCounts(each.keys, each.counts) for each in self.words},
            initial_rows=self.initial_rows.decode() if self.initial_rows else None,
        )


class WindowRecord(Record):
    panes: list[ClassStatisticsRecord] = field(name="panes")

    @classmethod
    def encode(cls, window: Window) -> Self:
        return cls(panes=list(map(ClassStatisticsRecord.encode, window.panes)))

    def decode(self) -> Window:
        return Window(panes=[record.decode() for record in self.panes])


class FittedNaiveBayesRecord(FittedRecord):
    model: ClassStatisticsRecord = field(name="model_")
    window: WindowRecord = field(name="window_")


class MetricSpaceRecord(Record):
    lower_bounds: np.ndarray = field(name="lo")
    upper_bounds: np.ndarray = field(name="hi")
    is_categorical: np.ndarray = field(name="is_symbolic")
    weights: np.ndarray = field(name="weights")
    p: float = field(name="p")

    @classmethod
    def encode(cls, space: MetricSpace) -> Self:
        return cls(space.lo, space.hi, space.is_categorical, space.weights, space.p)

    def decode(self) -> MetricSpace:
        return MetricSpace(
            lo=self.lower_bounds,
            hi=self.upper_bounds,
            is_categorical=self.is_categorical,
            weights=self.weights,
            p=self.p,
        )


class NeighborTargetsRecord(Record):
    classes: np.ndarray = field(name="classes")
    weights: np.ndarray = field(name="weights")
    values: np.ndarray = field(name="values")
    class_count: int = field(name="n_classes")

    @classmethod
    def encode(cls, targets: NeighborTargets) -> Self:
        return cls(targets.classes, targets.weights, targets.values, targets.n_classes)

    def decode(self) -> NeighborTargets:
        return NeighborTargets(
            classes=self.classes, weights=self.weights, values=self.values, n_classes=self.class_count
        )


class VotingRecord(Record):
    n_neighbors: int = field(name="n_neighbors")
    weighting: str = field(name="weighting")
    smoothing: float = field(name="smoothing")

    @classmethod
    def encode(cls, voting: VotingRule) -> Self:
        return cls(n_neighbors=voting.n_neighbors, weighting=voting.weighting, smoothing=voting.smoothing)

    def decode(self) -> VotingRule:
        return VotingRule(n_neighbors=self.n_neighbors, weighting=self.weighting, smoothing=self.smoothing)


class NeighborsModelRecord(Record):
    space: MetricSpaceRecord = field(name="space")
    rows: np.ndarray = field(name="rows")
    row_indices: np.ndarray = field(name="numbers")
    targets: NeighborTargetsRecord = field(name="ballots")
    voting: VotingRecord = field(name="rule")
    features: FeaturesRecord | None = field(name="features", default=None)


class FittedNeighborsRecord(FittedRecord):
    model: NeighborsModelRecord = field(name="model_")


class CandidateRecord(Record):
    n_clusters: int = field(name="n_clusters")
    silhouette: float = field(name="silhouette")
    stability: float = field(name="stability")
    shuffled_silhouette: float = field(name="shuffled_silhouette")
    shuffled_stability: float = field(name="shuffled_stability")
    is_real: bool = field(name="is_real")

    @classmethod
    def encode(cls, candidate: Candidate) -> Self:
        return cls(
            n_clusters=candidate.n_clusters,
            silhouette=candidate.silhouette,
            stability=candidate.stability,
            shuffled_silhouette=candidate.shuffled_silhouette,
            shuffled_stability=candidate.shuffled_stability,
            is_real=candidate.is_real,
        )

    def decode(self) -> Candidate:
        return Candidate(
            n_clusters=self.n_clusters,
            silhouette=self.silhouette,
            stability=self.stability,
            shuffled_silhouette=self.shuffled_silhouette,
            shuffled_stability=self.shuffled_stability,
            is_real=self.is_real,
        )


class SelectionRecord(Record):
    candidates: list[CandidateRecord] = field(name="candidates")

    @classmethod
    def encode(cls, selection: ClusterSelection) -> Self:
        return cls(candidates=list(map(CandidateRecord.encode, selection.candidates)))

    def decode(self) -> ClusterSelection:
        return ClusterSelection(candidates=[record.decode() for record in self.candidates])


class KMeansModelRecord(Record):
    space: MetricSpaceRecord = field(name="space")
    centroids: np.ndarray = field(name="centres")
    stats: GroupStatsRecord = field(name="tallies")
    initial_rows: np.ndarray = field(name="early")
    outlier_rates: np.ndarray | None = field(name="outlier_rates", default=None)


class FittedKMeansRecord(FittedRecord):
    model: KMeansModelRecord = field(name="model_")
    labels: np.ndarray = field(name="labels_")
    inertia: float = field(name="inertia_")
    iteration_count: int = field(name="n_iter_")
    selection: SelectionRecord | None = field(name="choice_")


class HoeffdingTreeRecord(Record):
    """The positions within these arrays, which `hoeffding/state.py` names, are part of the format."""

    counters: np.ndarray = field(name="counters")
    is_categorical: np.ndarray = field(name="is_symbolic")
    node_links: np.ndarray = field(name="links")
    node_stats: np.ndarray = field(name="numbers")
    means: np.ndarray = field(name="means")
    category_sets: np.ndarray = field(name="sets")
    bin_edges: np.ndarray = field(name="edges")
    histograms: np.ndarray = field(name="bins")

    @classmethod
    def encode(cls, arrays: TreeArrays) -> Self:
        return cls(
            counters=arrays.counters,
            is_categorical=arrays.is_categorical,
            node_links=arrays.links,
            node_stats=arrays.stats,
            means=arrays.means,
            category_sets=arrays.category_sets,
            bin_edges=arrays.edges,
            histograms=arrays.histograms,
        )

    def decode(self) -> TreeArrays:
        return TreeArrays(
            counters=self.counters,
            is_categorical=self.is_categorical,
            links=self.node_links,
            stats=self.node_stats,
            means=self.means,
            category_sets=self.category_sets,
            edges=self.bin_edges,
            histograms=self.histograms,
        )


class FittedStreamingTreeRecord(FittedRecord):
    tree: HoeffdingTreeRecord = field(name="sapling_")
