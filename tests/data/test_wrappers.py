import tracemalloc

import numpy as np
import pytest
from torch.utils.data import DataLoader

from noether.core.schemas.dataset import DatasetBaseConfig
from noether.data import Collator, PropertySubsetWrapper, Subset
from noether.data.base.wrappers import wrap_dataset
from noether_base.errors import NoetherWarning
from tests.data.parts import Pairs, Ramp, ramp, wrapper


def wrap(dataset, *wrappers):
    return wrap_dataset(dataset, DatasetBaseConfig(wrappers=list(wrappers)))


@pytest.mark.parametrize(
    ("config", "indices"),
    [
        (wrapper("Subset", end_index=0), []),
        (wrapper("Subset", end_percent=0.0), []),
        (wrapper("Subset", start_index=0), [0, 1, 2]),
        (wrapper("Subset", indices=[-1, 0]), [2, 0]),
        (wrapper("Repeat", repetitions=1), [0, 1, 2]),
        (wrapper("Shuffle", seed=0), [2, 0, 1]),
    ],
)
def test_plain_dataset_is_given_python_ints(config, indices):
    wrapped = wrap(Pairs(3), config)
    assert list(wrapped) == [(index, int) for index in indices]
    with pytest.raises(IndexError):
        wrapped[len(indices)]


def test_index_outside_the_dataset_is_refused():
    with pytest.raises(ValueError, match="index 3, but the dataset has 3 samples"):
        wrap(Pairs(3), wrapper("Subset", indices=[0, 3]))


def test_unseeded_shuffle_follows_the_global_state():
    orders = []
    for seed in (0, 0, 1):
        np.random.seed(seed)
        orders.append(list(wrap(Pairs(20), wrapper("Shuffle"))))
    assert orders[0] == orders[1] != orders[2]


def test_ranges_and_repeats_take_constant_memory():
    config = DatasetBaseConfig(wrappers=[wrapper("Subset", start_percent=0.5), wrapper("Repeat", repetitions=4)])
    tracemalloc.start()
    wrapped = wrap_dataset(Pairs(10**9), config)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**6
    assert (len(wrapped), wrapped[2 * 10**9 - 1][0]) == (2 * 10**9, 10**9 - 1)


def test_settings_reach_the_innermost_dataset():
    wrapped = ramp(excluded_properties=["y"], wrappers=[wrapper("Subset", start_index=5)])
    inner = wrapped.dataset.dataset
    wrapped.pipeline, wrapped.compute_statistics = Collator(), True
    assert wrapped.pipeline is inner.pipeline is not None
    assert inner.compute_statistics
    assert wrapped.getitem_x(1).tolist() == [6, 6]


def test_loader_cannot_bypass_a_wrapper():
    class Batched(list):
        def __getitems__(self, indices):
            return [self[index] for index in indices]

    assert next(iter(DataLoader(Subset(Batched(range(5)), [4, 3]), batch_size=2))).tolist() == [4, 3]


@pytest.mark.parametrize(
    ("keys", "kept"),
    [
        ({"included_properties": ["x"]}, ["x"]),
        ({"excluded_properties": ["x"]}, ["index", "y"]),
        ({"included_properties": ["y", "x", "index"], "excluded_properties": ["y"]}, ["index", "x"]),
    ],
)
def test_filter_calls_only_the_getters_it_keeps(keys, kept):
    dataset = ramp(**keys)
    assert list(dataset[2]) == kept
    assert dataset.calls == [(name, 2) for name in kept if name != "index"]
    assert dataset.get_all_getitem_names() == [f"getitem_{name}" for name in kept if name != "index"]


def test_filter_reaches_through_other_wrappers():
    inner = ramp(excluded_properties=["index"], wrappers=[wrapper("Subset", start_index=5)])
    assert PropertySubsetWrapper(inner, ["y"])[1] == {"y": -6}
    assert inner.calls == [("y", 6)]
    with pytest.raises(AttributeError, match="'index' does not exist"):
        PropertySubsetWrapper(inner, ["index"])


def test_filter_respects_a_custom_getitem():
    class Extended(Ramp):
        def __getitem__(self, idx):
            return {**super().__getitem__(idx), "extra": 1}

    assert PropertySubsetWrapper(Extended(DatasetBaseConfig()), ["extra", "y"])[2] == {"y": -2, "extra": 1}


def test_unknown_properties_are_named():
    with pytest.raises(AttributeError, match=r"'xx' does not exist\. Did you mean 'x'"):
        ramp(included_properties=["xx"])
    with pytest.warns(NoetherWarning, match=r"'yy' does not exist\. Did you mean 'y'"):
        assert list(ramp(excluded_properties=["yy"])[0]) == ["index", "x", "y"]


def test_filter_on_plain_samples():
    assert PropertySubsetWrapper([{"a": 1, "b": 2}], excluded=["a"])[0] == {"b": 2}
    with pytest.raises(ValueError, match="only in dict samples, not in a tuple"):
        PropertySubsetWrapper(Pairs(1), ["a"])[0]
