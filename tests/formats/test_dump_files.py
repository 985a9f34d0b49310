"""Dump files that are unusual, but that a real program can write."""

import json

import numpy as np
import pytest

from bndiag import BndiagError
from bndiag.formats.dumps.dump import read_dump


def test_a_nan_as_msvc_prints_it_in_capitals(tmp_path):
    (tmp_path / "x.csv").write_text("1.5,-NAN(IND)\n2.5,3.5\n")
    np.testing.assert_array_equal(read_dump(tmp_path / "x.csv").runs[0]["x"], [1.5, np.nan, 2.5, 3.5])


def test_a_long_row_in_quotes_is_refused(tmp_path):
    (tmp_path / "x.csv").write_text('"' + "1.5," * 50_000 + '2"\n')
    with pytest.raises(BndiagError, match="without quotes"):
        read_dump(tmp_path / "x.csv")


def test_a_folder_of_files_without_numbers_holds_nothing(tmp_path):
    for name in "ab":
        np.savez(tmp_path / name, labels=np.array(["cat"]))
    assert read_dump(tmp_path).runs == [{}]


def with_manifest(folder, dtype):
    np.arange(4, dtype=">f4").tofile(folder / "x.bin")
    (folder / "manifest.json").write_text(json.dumps({"tensors": [{"name": "x", "dtype": dtype}]}))
    return folder


def test_a_big_endian_raw_file_is_read_in_the_native_order(tmp_path):
    array = read_dump(with_manifest(tmp_path, ">f4")).runs[0]["x"]
    assert (array.dtype.isnative, array.tolist()) == (True, [0, 1, 2, 3])


def test_a_manifest_that_names_a_text_type_is_refused(tmp_path):
    with pytest.raises(BndiagError, match="str is no type of number"):
        read_dump(with_manifest(tmp_path, "str"))


@pytest.mark.parametrize(("name", "save"), [("x.npy", np.save), ("x.npz", np.savez)])
def test_python_objects_are_refused(tmp_path, name, save):
    save(tmp_path / name, np.array([{}, []], object))
    with pytest.raises(BndiagError, match="holds Python objects"):
        read_dump(tmp_path / name)
