import argparse
import codecs
import collections
import os
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from numpy._core import multiarray

from robotstack.core.messages import RobotstackError
from robotstack.core.pickles import read_pickle

EMPTY = multiarray._reconstruct, (np.ndarray, (0,), b"b")


class Reduced:
    """Pickles as this call, with this state."""

    def __init__(self, *recipe):
        self.recipe = recipe

    def __reduce__(self):
        return self.recipe


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("pickles") / "stats.pkl"

    def read(content):
        path.write_bytes(content)
        return read_pickle(path, 100_000)

    return read


@given(
    array=arrays.arrays(
        st.sampled_from(["<f4", ">f8", "u1", "i8", "?", "U3", "S2"]),
        arrays.array_shapes(min_dims=0, min_side=0),
    ),
    protocol=st.integers(2, 5),
)
def test_arrays_come_back_as_pickle_reads_them(read, array, protocol):
    content = pickle.dumps([array, array.T], protocol)
    for found, expected in zip(read(content), pickle.loads(content), strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("protocol", range(2, 6))
def test_what_other_tools_store(read, protocol):
    value = collections.OrderedDict(
        mean=np.float32(0.5),
        options=argparse.Namespace(rate=1),
        infos=np.array([{"a": 1}, None]),
        raw=b"\xff",
    )
    np.testing.assert_equal(read(pickle.dumps(value, protocol)), value)


def test_a_file_from_numpy_1(read):
    content = pickle.dumps(np.arange(3.0), 2).replace(b"numpy._core", b"numpy.core")
    assert read(content).tolist() == [0, 1, 2]


def test_a_pickle_that_names_code_is_refused_unrun(read, tmp_path):
    with pytest.raises(RobotstackError, match=r"stats.pkl was refused.*mkdir"):
        read(pickle.dumps({"mean": Reduced(os.mkdir, (str(tmp_path / "ran"),))}))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(
            pickle.dumps(Reduced(multiarray._reconstruct, (np.ndarray, (10**9,), b"b"))), id="shape"
        ),
        pytest.param(pickle.dumps(Reduced(np.ndarray, ((10**9,),))), id="constructor"),
        pytest.param(
            pickle.dumps(Reduced(*EMPTY, (1, (10**9,), np.dtype("f4"), False, b"1234"))), id="state"
        ),
        pytest.param(pickle.dumps(Reduced(*EMPTY, (1, (10**7,), np.dtype("O"), False, [1]))), id="objects"),
        pytest.param(pickle.dumps(Reduced(np.dtype, ("(9999999,)O",))), id="subarray"),
        pytest.param(pickle.dumps(Reduced(multiarray.scalar, (np.dtype("S999999999"),))), id="scalar"),
        pytest.param(pickle.dumps(Reduced(codecs.encode, ("a", "rot13"))), id="codec"),
        pytest.param(b"\x80\x04\x8e" + (10**12).to_bytes(8, "little") + b".", id="bytes"),
        pytest.param(b"\x80\x02Nr" + (10**9).to_bytes(4, "little") + b".", id="memo"),
        pytest.param(pickle.dumps(bytes(200_000)), id="file"),
    ],
)
def test_a_false_or_absurd_claim_is_refused(read, content):
    with pytest.raises(RobotstackError, match=r"stats\.pkl"):
        read(content)


def test_a_pickle_cannot_alter_an_allowed_class(read):
    with pytest.raises(RobotstackError, match="alter"):
        read(b"cargparse\nNamespace\n(N(Vmark\nI1\ndtb.")
    assert not hasattr(argparse.Namespace, "mark")


def test_a_pickle_cut_at_any_byte_is_refused(read):
    content = pickle.dumps({"mean": np.arange(3.0)})
    for length in range(len(content)):
        with pytest.raises(RobotstackError):
            read(content[:length])
