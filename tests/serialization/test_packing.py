import pickle
import zipfile

import numpy as np
import pytest
from allocations import measure_peak_bytes
from msgspec.structs import replace
from numpy.testing import assert_array_equal

import sapwood as sw
from sapwood.serialization import ensemble_records
from sapwood.serialization.ensemble_records import EnsembleRecord
from sapwood.serialization.packing import MIN_BLOCK_SIZE, pack_array, unpack_array


@pytest.mark.parametrize("size", [0, 1, 256, 257, MIN_BLOCK_SIZE, 2 * MIN_BLOCK_SIZE + 1])
@pytest.mark.parametrize("distinct_count", [1, 256, 100_000])
def test_packing_preserves_every_bit(size, distinct_count):
    rng = np.random.default_rng(0)
    values = rng.choice(np.append([np.nan, -0.0, 0.0, np.inf], rng.normal(size=distinct_count)), size)
    assert_array_equal(unpack_array(pack_array(values), size, np.float64).view(np.int64), values.view(np.int64))


@pytest.mark.parametrize(
    ("extreme", "expected_bytes"),
    [(127, 1), (-128, 1), (128, 2), (-32769, 4), (2**31, 8), (0.5, 8), (-0.0, 8), (np.nan, 8), (-np.inf, 8)],
)
def test_narrowing_preserves_every_bit(extreme, expected_bytes):
    blocks = pack_array(values := np.array([1.0, extreme]), uses_dictionary=False)
    assert blocks[0].compute().values.itemsize == expected_bytes
    assert unpack_array(blocks, 2, np.float64).tobytes() == values.tobytes()


def test_values_of_a_wider_dtype_are_rejected():
    with pytest.raises(TypeError, match="safe"):
        unpack_array(pack_array(np.array([2**32]), uses_dictionary=False), 1, np.int32)


@pytest.mark.parametrize("uses_dictionary", [False, True])
@pytest.mark.parametrize("size", [9, 11])
def test_wrong_size_is_rejected(size, uses_dictionary):
    with pytest.raises(ValueError, match="expected"):
        unpack_array(pack_array(np.arange(10), uses_dictionary), size, np.int64)


@pytest.mark.parametrize("field", ["feature", "left_deltas"])
@pytest.mark.parametrize("invalid_index", [-7, 0.5, 10**6, 2**40])
def test_packed_ensemble_with_invalid_index_is_rejected(field, invalid_index, monkeypatch):
    monkeypatch.setattr(ensemble_records, "MAX_STORED_VALUES", 0)
    rng = np.random.default_rng(0)
    model = sw.ForestRegressor(n_estimators=5).fit(rng.normal(size=(600, 3)), rng.normal(size=600))
    record = EnsembleRecord.encode(model.model_)
    blocks = getattr(record.packed_nodes, field)
    values = unpack_array(blocks, blocks[0].compute().codes.shape[1], float)
    values[0] = invalid_index
    record.packed_nodes = replace(record.packed_nodes, **{field: pack_array(values)})
    with pytest.raises((ValueError, IndexError)):
        record.decode().validate(model.schema_, 1)


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (sw.ForestClassifier(n_estimators=5), (3000, 5)),
        (sw.NeighborsClassifier(n_neighbors=1, column_weights=None), (3000, 300)),
    ],
    ids=["forest", "neighbors"],
)
def test_save_and_load_need_less_than_one_extra_copy(model, shape, tmp_path):
    model.fit(np.random.default_rng(0).normal(size=shape), np.arange(shape[0]) % 100).save(tmp_path / "model")
    model_bytes = len(pickle.dumps(model))
    assert measure_peak_bytes(lambda: model.save(tmp_path / "model")) < 0.5 * model_bytes
    assert measure_peak_bytes(lambda: sw.load(tmp_path / "model")) < 1.6 * model_bytes


def test_small_ensemble_with_distinct_values_is_stored_uncompressed(tmp_path):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, 3))
    model = sw.ForestRegressor(n_estimators=5).fit(X, rng.normal(size=600))
    model.footprint_ = model.drift_reference_ = None
    model.save(tmp_path / "model")
    with zipfile.ZipFile(tmp_path / "model") as archive:
        arrays = [member for member in archive.infolist() if member.filename.endswith(".npy")]
    assert len(model.model_.feature) >= ensemble_records.MIN_NODES_TO_PACK
    assert {member.compress_type for member in arrays} == {zipfile.ZIP_STORED}
    assert_array_equal(sw.load(tmp_path / "model").predict(X), model.predict(X))
