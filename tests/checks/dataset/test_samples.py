import itertools
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.checks.data_parts import (
    HELD_BACK,
    clouds,
    collated,
    config,
    fine,
    held_back,
    learner,
    noise,
    only_failure,
    pad,
    row,
    standardise,
    steps,
    stream,
    table,
    tokens,
)
from tests.checks.harness import fails


def test_an_empty_dataset():
    assert "is empty" in fails("dataset::length[train]", config(table(row, 0)))


def test_a_length_that_counts_one_too_many():
    section = table(lambda data, i: data[i], 9, data=noise(0, 8, 3))
    assert "the length is 9, but index 8 cannot be read" in only_failure("dataset::length[train]", config(section))


def test_a_length_that_changes():
    class Queue(list):
        def __init__(self):
            super().__init__(range(9))

        def __getitem__(self, index):
            return self.pop()

    assert "changed from 9 to 7" in only_failure("dataset::length[train]", config({"kind": Queue}))


def test_an_empty_stream():
    assert "yields no sample" in only_failure("dataset::length[train]", config(stream(list)))


@pytest.mark.parametrize(("size", "check"), [(1, "length"), (40, "stateless")])
def test_a_stream_that_can_be_read_once(size, check):
    once = map(row, range(size))
    assert "empty on its second pass" in only_failure(f"dataset::{check}[train]", config(stream(lambda: once)))


def test_an_endless_stream_and_a_billion_samples_cost_a_multiple_of_the_pool():
    reads = itertools.count()

    def counted(index):
        next(reads)
        return row(index)

    assert not fine(
        "dataset::length[train]", config(stream(lambda: map(counted, itertools.count()), pipeline=steps())), samples=40
    )
    assert not fine("dataset::length[train]", config(table(counted, 10**9), table(counted, 10**9, 10**9)), samples=40)
    assert next(reads) < 400 + 2 * 15 * 40  # dataset::disjoint takes digests of 16 pools of each split


@pytest.mark.parametrize("size", [1, 2, 3])
def test_tiny_datasets(size):
    section = {"size": size, "dataset_normalizers": {"x": standardise()}, "pipeline": steps(samplers=[["x", "y"]])}
    fine("dataset::length[train]", config(clouds(**section), clouds(start=HELD_BACK, **section), **learner(3, 2)))


@dataclass
class Record:
    x: torch.Tensor
    name: str


UNUSUAL_FIELDS = {
    "bool": lambda i: noise(i, 5) > 0,
    "uint8": lambda i: (noise(i, 8, 8) * 40 + 120).byte(),
    "uint16": lambda i: np.arange(i, i + 6, dtype=np.uint16),
    "torch uint32": lambda i: torch.arange(i, i + 6).to(torch.uint32),
    "half": lambda i: noise(i, 64).abs().half() * 9000,
    "bfloat16": lambda i: noise(i, 6, 3).bfloat16(),
    "float8": lambda i: noise(i, 6).to(torch.float8_e4m3fn),
    "complex": lambda i: torch.complex(noise(i, 6), noise(i + 1, 6)).conj(),
    "sparse": lambda i: noise(i, 4, 4).relu().to_sparse(),
    "0-d": lambda i: np.array(float(noise(i))),
    "empty": lambda i: torch.empty(0, 4),
    "sometimes empty": lambda i: noise(i, i % 3, 4),
    "reversed view": lambda i: noise(i, 6).numpy()[::-1],
    "big-endian": lambda i: noise(i, 6).numpy().astype(">f4"),
    "with a graph": lambda i: noise(i, 6).requires_grad_(),
    "list of numbers": lambda i: tokens(i).tolist(),
    "list of lists": lambda i: noise(i, 1 + i % 3, 2).tolist(),
    "huge number": lambda i: 10**30 + i,
    "text": lambda i: f"sentence {i}",
    "array of text": lambda i: np.array([str(i), "b"]),
    "dates": lambda i: np.array([i, i + 1], dtype="datetime64[D]"),
    "object": lambda i: SimpleNamespace(x=noise(i, 3)),
    "dataclass": lambda i: Record(noise(i, 3), str(i)),
    "optional": lambda i: None if i % 2 else f"note {i}",
}


@pytest.mark.parametrize("field", UNUSUAL_FIELDS.values(), ids=UNUSUAL_FIELDS)
def test_unusual_fields_are_accepted(field):
    def read(index):
        return {"x": noise(index, 4) if index % 2 else torch.rand(4), "extra": field(index), "y": 0}

    fine(
        "dataset::length[train]",
        config(
            table(read, 12, pipeline={"kind": lambda samples: samples}),
            table(lambda i: {"extra": field(i), "y": i % 2}, 8, 100),
        ),
    )


def test_pictures_are_compared_by_their_pixels():
    image = pytest.importorskip("PIL.Image")

    def read(index):
        return image.fromarray((noise(index, 8, 8, 3) * 40 + 120).byte().numpy()), 0

    assert not fine("dataset::length[train]", config(table(read), held_back(read)))
    assert "all 24 samples" in only_failure("dataset::variety[train]", config(table(lambda i: read(0))))


def rarely(odd):
    return lambda i: odd if i == 5 else {"x": noise(i, 4), "y": i / 2}


@pytest.mark.parametrize(
    ("odd", "evidence"),
    [
        ({"x": noise(0, 4).double(), "y": 0.5}, "float64 of rank 1 at index 5"),
        ({"x": noise(0, 1, 4), "y": 0.5}, "float32 of rank 2 at index 5"),
        ({"x": None, "y": 0.5}, "not a number at index 5"),
        ({"x": noise(0, 4)}, "missing at index 5"),
        ({"x": noise(0, 4), "y": 1}, "'y' is float in most samples, but int"),
        (None, "index 5 of train gives None"),
    ],
)
def test_a_rare_sample_of_another_type(odd, evidence):
    assert evidence in only_failure("dataset::dtypes[train]", config(table(rarely(odd))))


def test_a_type_that_varies_inside_a_nested_tuple():
    section = table(lambda i: ((noise(i, 4), noise(i, 2).to(torch.float64 if i == 3 else torch.float32)), 1))
    assert "'0.1' is float32" in only_failure("dataset::dtypes[train]", config(section))


@pytest.mark.parametrize(
    ("odd", "warning"),
    [({"x": noise(0, 4).double(), "y": 0.5}, "but float64"), ({"x": noise(0, 4), "y": 1}, ""), (None, "")],
)
def test_types_that_the_pipeline_evens_out(odd, warning):
    def collate(samples):
        kept = [sample for sample in samples if sample is not None]
        return {"x": torch.stack([s["x"].float() for s in kept]), "y": torch.tensor([float(s["y"]) for s in kept])}

    assert warning in fine("dataset::dtypes[train]", collated(rarely(odd), collate))


def test_a_missing_return():
    assert "none of the 24 reads" in only_failure("dataset::dtypes[train]", config(table(lambda i: None)))


def window(index):
    return noise(0, 30)[index : index + 8]


def test_a_last_window_that_is_short():
    text = only_failure("dataset::sizes[train]", config(table(window, pipeline=steps())))
    assert "shape (8,), but (7,) at index 23" in text
    assert "__len__" in text


def test_a_short_window_that_is_padded_or_never_batched():
    assert not fine("dataset::sizes[train]", collated(window, pad))
    assert "but (7,)" in fine("dataset::sizes[train]", config(table(window)))
