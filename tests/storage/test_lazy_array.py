"""LazyArray, with h5py as the oracle."""

import os
import pickle
import shutil

import h5py
import hdf5plugin
import numpy as np
import pytest
from helpers import CORPUS, assert_same, flip_byte
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from h5press import H5pressError, HDFDataset, LazyArray
from h5press.storage import chunked, files
from h5press.storage.chunked import ChunkedReader
from h5press.storage.contiguous import ContiguousReader
from h5press.storage.files import FileRef
from h5press.storage.locate import dataset_keys
from h5press.storage.readers import H5pyReader

SHAPE = (9, 7, 8)
DATA = np.arange(np.prod(SHAPE)).reshape(SHAPE).astype(">i4")
LAYOUTS = {
    "contiguous": (ContiguousReader, {}),
    "chunks": (ChunkedReader, {"chunks": (4, 3, 5)}),
    "rows": (ChunkedReader, {"chunks": (2, 7, 8), "compression": "gzip"}),
    "gzip": (ChunkedReader, {"chunks": (4, 3, 5), "compression": "gzip", "shuffle": True}),
    "zstd": (ChunkedReader, {"chunks": (4, 3, 5), **hdf5plugin.Zstd()}),
    "lz4": (ChunkedReader, {"chunks": (4, 7, 8), **hdf5plugin.LZ4(nbytes=256)}),
    "lzf": (H5pyReader, {"chunks": (4, 3, 5), "compression": "lzf"}),
}


@pytest.fixture(scope="module")
def layouts(tmp_path_factory):
    path = tmp_path_factory.mktemp("layouts") / "all.h5"
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, (_, options) in LAYOUTS.items():
            file.create_dataset(name, data=DATA, **options)
    return path


def reader_of(array):
    return array.reader(array.file.open())


AXIS = (
    st.integers(-7, 6)
    | st.slices(7)
    | st.lists(st.integers(-7, 6), min_size=2, max_size=2)
    | st.just(np.array([[1], [0]]))
)
INDICES = (
    hnp.basic_indices(SHAPE, allow_newaxis=True)
    | st.lists(AXIS, max_size=3).map(tuple)
    | st.tuples(AXIS, st.just(...), AXIS)
    | st.sampled_from([SHAPE[:1], SHAPE[:2], SHAPE]).flatmap(lambda shape: hnp.arrays(bool, shape))
)


@pytest.mark.parametrize("name", LAYOUTS)
@settings(max_examples=120)
@given(index=INDICES)
def test_indexing_agrees_with_numpy(layouts, name, index):
    array = LazyArray(layouts, name)
    assert type(reader_of(array)) is LAYOUTS[name][0]
    found = array[index]
    assert_same(found, DATA[index])
    assert np.isscalar(found) or found.flags.writeable


@pytest.mark.parametrize("name", LAYOUTS)
@settings(max_examples=40)
@given(edges=st.lists(st.integers(0, DATA.size), min_size=2, max_size=2).map(sorted), rows=st.lists(st.integers(0, 8)))
def test_flat_ranges_and_gathers(layouts, name, edges, rows):
    array, rows = LazyArray(layouts, name), np.array(rows, np.int64)
    assert_same(array.flat(*edges), DATA.ravel()[slice(*edges)])
    assert_same(reader_of(array).take(rows), DATA[rows])
    assert_same(
        reader_of(array).join(np.array([edges[0], 3]), np.array([edges[1], 5])).tolist(), [*range(*edges), 3, 4]
    )


@pytest.mark.parametrize("index", [9, (0, 0, 0, 0), [0, -10], np.ones(3, bool), 0.5, (..., ...)], ids=str)
@pytest.mark.parametrize("name", ["contiguous", "gzip"])
def test_bad_indices(layouts, name, index):
    with pytest.raises(IndexError):
        LazyArray(layouts, name)[index]


def test_unallocated_chunks_and_filter_masks():
    with h5py.File("a.h5", "w") as file:
        dataset = file.create_dataset("x", (12,), "i4", chunks=(4,), compression="gzip", shuffle=True, fillvalue=-9)
        dataset[:4] = 1
        dataset.id.write_direct_chunk((8,), np.arange(4, dtype="i4").tobytes(), filter_mask=0b11)
    array = LazyArray("a.h5")
    assert type(reader_of(array)) is ChunkedReader
    assert array[:].tolist() == [1] * 4 + [-9] * 4 + [0, 1, 2, 3]


def test_large_chunks_on_threads_with_a_bounded_cache(monkeypatch):
    monkeypatch.setattr(chunked, "CACHE_BYTES", 2 << 20)
    data = np.random.default_rng(0).integers(9, size=(64, 256, 256), dtype=np.uint8)
    with h5py.File("a.h5", "w") as file:
        offset = (
            file.create_dataset("x", data=data, chunks=(32, 32, 32), compression="gzip")
            .id.get_chunk_info(0)
            .byte_offset
        )
    array = LazyArray("a.h5")
    for row in range(0, 256, 16):
        assert_same(array[:, row : row + 20], data[:, row : row + 20])
    assert 0 < sum(map(len, chunked.cache.chunks.values())) <= 2 << 20
    flip_byte("a.h5", offset + 50)
    with pytest.raises(H5pressError, match="chunk 0 is damaged"):
        LazyArray("a.h5")[0]


def test_paths_are_split_at_the_part_that_is_a_file(layouts):
    os.mkdir("runs.h5_old")
    for name in ("vol.h5", "VOL.HDF5", "vol.nc"):
        with h5py.File(f"runs.h5_old/{name}", "w") as file:
            file["group/main"] = [1, 2]
            file["group/main"].attrs["unit"] = "nm"
        for array in (
            LazyArray(f"runs.h5_old/{name}/group/main"),
            pickle.loads(pickle.dumps(LazyArray(f"runs.h5_old/{name}"))),
        ):
            assert (np.asarray(array).tolist(), array.attrs, array.ndim, len(array)) == ([1, 2], {"unit": "nm"}, 1, 2)
    with pytest.raises(H5pressError, match="7 datasets: chunks, contiguous"):
        LazyArray(layouts)
    with pytest.raises(FileNotFoundError):
        LazyArray("runs.h5_old/none.h5/main")


REFUSED = {
    ("1_vds.h5", "vds_dset"): "1_b.h5",
    ("test_file.hdf5", "links_group/broken_soft_link"): "missing_dataset",
    ("test_file.hdf5", "links_group/external_link_to_missing_file"): "missing_file.hdf5",
    ("test_odd_datasets_latest.hdf5", "contiguous_no_storage"): "null dataspace",
    ("float.h5", "quadprecision"): "datatype",
    ("tfilters.h5", "myfilter"): "myfilter.*405",
    ("tfilters.h5", "external"): "ext1.bin",
}


def assert_equal_deeply(found, expected):
    if getattr(expected, "dtype", np.dtype("i1")).names:
        for name in expected.dtype.names:
            assert_equal_deeply(found[name], expected[name])
    elif isinstance(expected, np.ndarray) and expected.dtype == object:
        assert found.shape == expected.shape
        for pair in zip(found.flat, expected.flat):
            assert_equal_deeply(*pair)
    elif isinstance(expected, h5py.Reference):
        assert type(found) is type(expected)
    else:
        np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("name", sorted(path.name for path in CORPUS.glob("hdf5/*")) or ["no corpus"])
def test_every_dataset_of_the_corpus_equals_h5py_or_names_the_cause(corpus, name):
    path = corpus / "hdf5" / name
    oracle = path
    if name == "test_byteshuffle_compressed_datasets_latest.hdf5":  # h5py refuses it, for a flag that its writer left
        oracle = path.with_name("fletcher32_datasets_latest.hdf5")  # the same values
    keys = dataset_keys(FileRef.to(path))
    assert keys
    for key in keys:
        if cause := REFUSED.get((name, key), "lzo" * (name == "Tables_lzo1.h5")):
            with pytest.raises(H5pressError, match=cause):
                LazyArray(path, key)[...]
            continue
        with h5py.File(oracle) as file:
            expected = file[key][...]
        array = LazyArray(path, key)
        assert_equal_deeply(array[...], expected)
        if expected.ndim and len(expected) > 1:
            assert_equal_deeply(array[[-1, 0]], expected[[-1, 0]])


def test_a_missing_virtual_source_fails_only_where_it_is_asked_for(corpus):
    for name in ("5_vds.h5", "5_a.h5", "5_c.h5"):
        shutil.copy(corpus / "hdf5" / name, name)
    array, whole = LazyArray("5_vds.h5"), LazyArray(corpus / "hdf5" / "5_vds.h5")
    assert_same(array[::3], whole[::3])
    with pytest.raises(H5pressError, match=r"5_b\.h5"):
        array[4]


def test_sources_are_found_beside_a_symbolic_link_and_missed_once_they_are_gone():
    os.mkdir("blobs")
    os.mkdir("snapshot")
    layout = h5py.VirtualLayout((2,), int)
    layout[:] = h5py.VirtualSource("data.h5", "x", (2,))
    with h5py.File("blobs/1", "w") as master, h5py.File("blobs/2", "w") as data:
        data["x"], master["link"] = [1, 2], h5py.ExternalLink("data.h5", "x")
        master.create_virtual_dataset("virtual", layout)
    os.symlink("../blobs/1", "snapshot/master.h5")
    os.symlink("../blobs/2", "snapshot/data.h5")
    virtual = LazyArray("snapshot/master.h5/virtual")
    assert LazyArray("snapshot/master.h5/link")[1] == virtual[1] == 2
    os.remove("snapshot/data.h5")
    with pytest.raises(H5pressError, match=r"data\.h5"):
        virtual[0]


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_a_reader_outlives_its_files_place_in_the_pool(compression):
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("x", data=np.arange(9), compression=compression)
    array = LazyArray("a.h5")
    reader = array.reader(array.file.open())
    files._shrink_pool()  # as another thread's opening of many files would
    assert reader.flat(2, 4).tolist() == [2, 3]


@pytest.mark.parametrize("libver", ["earliest", "latest"])
@pytest.mark.parametrize("maxshape", [(None, 6, 5), (4, None, 5), (4, 6, None), (None, None, 5), (9, 9, 9)])
def test_every_kind_of_chunk_index(libver, maxshape):
    values = np.arange(120).reshape(4, 6, 5)
    with h5py.File("a.h5", "w", libver=libver) as file:
        file.create_dataset("a", data=values, maxshape=maxshape, chunks=(2, 3, 2), compression="gzip")
    assert_same(LazyArray("a.h5")[...], values)


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_edge_chunks_that_may_be_unfiltered_are_left_to_h5py(compression):
    with h5py.File("a.h5", "w") as file:
        dataset = file.create_dataset("a", data=np.arange(20), chunks=(8,), shuffle=True, compression=compression)
        dataset.id.write_direct_chunk((16,), bytes(64))
    array = LazyArray("a.h5")
    assert not isinstance(array.reader(array.file.open()), ChunkedReader) and array[:16].tolist() == list(range(16))


def test_data_in_other_files_is_never_invented_mixed_or_taken_from_a_namesake():
    def write(value):
        with h5py.File("new.h5", "w") as file:
            file["a"] = np.full(4, value)
        os.replace("new.h5", "data.h5")

    write(1)
    with h5py.File("a.h5", "w") as file:
        file["link"] = h5py.ExternalLink("gone/data.h5", "a")
        file.create_dataset("raw", (9,), "u1", external=[("raw.bin", 0, 9)])[:] = 1
        for name, source in (("lost", "gone/data.h5"), ("virtual", "data.h5")):
            layout = h5py.VirtualLayout((4,), int)
            layout[:] = h5py.VirtualSource(source, "a", (4,))
            file.create_virtual_dataset(name, layout)
    os.truncate("raw.bin", 5)
    for name in ("link", "raw", "lost"):
        with pytest.raises(H5pressError, match="missing"):
            LazyArray("a.h5", name)[...]
    before = LazyArray("a.h5/virtual")
    assert before[0] == 1
    write(2)
    for array in (before, pickle.loads(pickle.dumps(before))):
        with pytest.raises(H5pressError, match="has changed since"):
            array[0]
    after = LazyArray("a.h5/virtual")
    assert after[0] == 2 and after.__dask_tokenize__() != before.__dask_tokenize__()


def test_a_name_that_is_not_utf8_does_not_hide_the_others():
    with h5py.File("a.h5", "w") as file:
        file["a"] = file[b"temp\xb0C"] = np.arange(3)
    assert HDFDataset("a.h5")["a"].tolist() == [0, 1, 2]


def test_a_virtual_dataset_within_one_file_stays_on_its_version():
    def write(value):
        with h5py.File("new.h5", "w") as file:
            file["source"], layout = np.full(4, value), h5py.VirtualLayout((4,), int)
            layout[:] = h5py.VirtualSource(".", "source", (4,))
            file.create_virtual_dataset("virtual", layout)
        os.replace("new.h5", "a.h5")

    write(1)
    array = LazyArray("a.h5/virtual")
    assert array[0] == 1
    write(2)
    assert (array[0], LazyArray("a.h5/virtual")[0]) == (1, 2)
