"""Lengths, weights and groups, in whatever holds them."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

from shardeck import (
    BlockShuffleSampler,
    DistributedSampler,
    GroupedBatchSampler,
    TokenBatchSampler,
    WeightedSampler,
)

N = 3000
RANDOM = np.random.default_rng(0)
ROWS = {
    "length": RANDOM.integers(1, 99, N).tolist(),
    "weight": RANDOM.random(N).tolist(),
    "bucket": RANDOM.choice(["wide", "tall", "square"], N).tolist(),
}
READERS = {
    "length": lambda values: TokenBatchSampler(DistributedSampler(len(values)), values, 300),
    "weight": lambda values: WeightedSampler(values, 500),
    "bucket": lambda values: GroupedBatchSampler(DistributedSampler(len(values)), values, 8),
}


def outcome(source):
    return source.state_dict(), list(source)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    import datasets

    nested = [{"length": length} for length in ROWS["length"]]
    whole = datasets.Dataset.from_dict(ROWS | {"meta": nested})
    folder = tmp_path_factory.mktemp("dataset")
    whole.save_to_disk(folder, num_shards=3)
    return datasets.load_from_disk(folder)


@pytest.mark.slow
@pytest.mark.parametrize("name", READERS)
@pytest.mark.parametrize(
    "view",
    [
        lambda rows: rows,
        lambda rows: rows.shuffle(seed=1),
        lambda rows: rows.select(range(100, 900)),
        lambda rows: rows.shuffle(seed=1).select([7, 7, *range(900, 100, -1)]),
        lambda rows: rows.select(range(300)).with_format("numpy"),
        lambda rows: rows.select(range(300)).with_format("torch"),
    ],
)
def test_a_datasets_column_is_read_through_arrow_as_its_rows(dataset, name, view, monkeypatch):
    column = view(dataset)[name]
    expected = outcome(READERS[name](np.asarray(list(column))))
    for by_rows in ("__iter__", "__getitem__"):
        monkeypatch.delattr(type(column), by_rows)
    assert outcome(READERS[name](column)) == expected


@pytest.mark.slow
def test_a_datasets_fields_transforms_and_nulls(dataset):
    read, few = READERS["length"], dataset.shuffle(seed=2).select(range(50))
    assert outcome(read(few["meta"]["length"])) == outcome(read(list(few["length"])))
    doubled = few.with_transform(lambda rows: {"length": [2 * n for n in rows["length"]]})
    assert outcome(read(doubled["length"])) == outcome(read([2 * n for n in few["length"]]))
    gappy = type(dataset).from_dict({"length": [5, None, 7], "bucket": ["a", None, "b"]})
    for name in gappy.column_names:
        with pytest.raises(ValueError, match=r"s\[2\] is null"):
            READERS[name](gappy.select([2, 0, 1])[name])
        (*batches,) = READERS[name](gappy.select([2, 0])[name])
        assert sorted(index for batch in batches for index in batch) == [0, 1]


@pytest.mark.parametrize("name", READERS)
def test_arrow_columns_are_read_as_their_lists(name):
    values = ROWS[name]
    chunks = pa.chunked_array([values[:1000], values[1000:]])
    padded = pa.array([None, *values])
    encoded = pa.chunked_array([chunk.dictionary_encode() for chunk in chunks.chunks])
    for column in (chunks, padded[1:], encoded):
        assert outcome(READERS[name](column)) == outcome(READERS[name](values))


@pytest.mark.parametrize(
    ("name", "values", "named"),
    [
        ("length", pa.array([1, None, 3]), r"lengths\[1\] is null"),
        ("length", pa.array([None, None]), r"lengths\[0\] is null"),
        ("length", [1, 2, None], r"lengths\[2\] .*None"),
        ("length", np.array([1, 2, None]), r"lengths\[2\] .*None"),
        ("length", np.array([1, np.nan, 3]), r"lengths\[1\] .*nan: fill or drop"),
        ("length", np.array([1.5, 2.0]), r"seconds.*np\.ceil"),
        ("length", [1, 2.5], r"lengths\[1\] .*2\.5.*seconds.*np\.ceil"),
        ("length", pa.array([1.5]), r"seconds.*np\.ceil"),
        ("length", pa.array([[1, 2], [3]]), "lengths must have a number a row.*list"),
        ("weight", pa.array([1.0, None]), r"weights\[1\] is null"),
        ("bucket", pa.array(["a", None]), r"groups\[1\] is null"),
        ("bucket", ["a", None], r"groups\[1\] must be a string.*None"),
        ("bucket", [1, "a"], r"groups\[1\] must be an integer.*'a'"),
        ("bucket", np.array([1.33, 0.75]), "an integer or a string"),
    ],
)
def test_a_bad_row_is_named(name, values, named):
    with pytest.raises((TypeError, ValueError), match=named):
        READERS[name](values)


@pytest.mark.slow
def test_a_data_frames_column_gives_labels_and_the_frame_does_not():
    import pandas as pd

    frame, read = pd.DataFrame({"a": ["x", "x"], "b": ["y", "z"]}, index=[9, 4]), READERS["bucket"]
    assert outcome(read(frame["b"].astype("category"))) == outcome(read(["y", "z"]))
    with pytest.raises(TypeError, match="groups must hold"):
        read(frame)


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", ">i4"])
def test_the_type_and_layout_of_integers_change_nothing(dtype):
    values = np.array(ROWS["length"], dtype)
    unaligned = np.frombuffer(b"\0" + values.tobytes(), dtype, offset=1)
    for name in ("length", "bucket"):
        for given in (values, values.repeat(2)[::2], unaligned):
            assert outcome(READERS[name](given)) == outcome(READERS[name](ROWS["length"]))


@pytest.fixture
def path(tmp_path):
    np.save(tmp_path / "numbers.npy", RANDOM.integers(1, 99, 40_000))
    return tmp_path / "numbers.npy"


@pytest.mark.parametrize("part", [slice(None), slice(1001, None), slice(None, 5, -2)])
@pytest.mark.parametrize(
    "make",
    [
        *READERS.values(),
        lambda values: WeightedSampler(values, 500, False),
        lambda values: BlockShuffleSampler(values, num_replicas=1000, rank=0),
        DistributedSampler,
    ],
)
def test_a_memory_map_pickles_as_its_file(path, make, part):
    source = make(np.load(path, mmap_mode="r")[part])
    once = pickle.loads(pickle.dumps(source))
    twice, deep = pickle.dumps(once), copy.deepcopy(source)
    assert len(twice) < 4000
    assert outcome(pickle.loads(twice)) == outcome(deep) == outcome(source)


@pytest.mark.parametrize("name", ["length", "weight"])
def test_a_map_that_differs_from_its_file_is_copied(path, name):
    private, replaced = (np.load(path, mmap_mode=mode) for mode in "cr")
    private[1] = 100
    sources = [READERS[name](private), READERS[name](replaced)]
    path.unlink()
    np.save(path, np.ones(40_000, np.int64))
    for source in sources:
        assert outcome(pickle.loads(pickle.dumps(source))) == outcome(source)


def test_a_file_that_has_changed_or_gone_since_the_pickling_is_refused(path):
    numbers = np.load(path, mmap_mode="r+")
    lengths, weights = (pickle.dumps(READERS[name](numbers)) for name in ("length", "weight"))
    numbers[1] += 1
    with pytest.raises(ValueError, match="weights has changed"):
        pickle.loads(weights)
    numbers[0] += 1
    with pytest.raises(ValueError, match=r"numbers\.npy has changed"):
        pickle.loads(lengths)
    path.unlink()
    with pytest.raises(FileNotFoundError, match=r"pickled sampler.*numbers\.npy"):
        pickle.loads(lengths)


@pytest.mark.slow
def test_pyarrow_is_not_needed():
    program = """
import sys
sys.modules["pyarrow"] = sys.modules["datasets"] = None
import shardeck
sampler = shardeck.DistributedSampler(3, shuffle=False)
assert list(shardeck.GroupedBatchSampler(sampler, ["a", "b", "a"], 2)) == [[0, 2], [1]]
assert list(shardeck.TokenBatchSampler(sampler, [1, 1, 1], 5)) == [[0, 1, 2]]
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
