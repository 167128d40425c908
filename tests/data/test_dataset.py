import pickle

import pytest
import torch

from noether.core.schemas.dataset import DatasetBaseConfig
from noether.data import Collator, ComposePreProcess, Dataset, with_normalizers
from noether.data.container import DataContainer
from tests.data.parts import Ramp, mean_std, ramp, wrapper

HALVE = mean_std(0, 2)


def test_sample_is_index_then_properties_in_alphabetical_order():
    dataset = ramp()
    assert list(dataset[3]) == ["index", "x", "y"]
    assert [sample["index"] for sample in dataset] == list(range(10))
    assert dataset.get_all_getitem_names() == ["getitem_x", "getitem_y"]


def test_subclass_has_its_own_getters_after_its_parent_was_read():
    ramp()[0]

    class Other(Ramp):
        getitem_y = None

        def getitem_a(self, idx):
            return idx

    assert list(Other(DatasetBaseConfig())[0]) == ["index", "a", "x"]
    assert list(ramp()[0]) == ["index", "x", "y"]


def test_getter_set_on_an_instance_belongs_to_it_alone():
    dataset = ramp()
    dataset.getitem_square = lambda idx: idx**2
    assert dataset[3]["square"] == 9
    assert "square" not in ramp()[3]


def test_each_form_of_the_decorator():
    class Forms(Dataset):
        @with_normalizers
        def getitem_a(self, idx):
            return torch.tensor(8.0)

        @with_normalizers()
        def getitem_b(self, idx):
            return torch.tensor(8.0)

        @with_normalizers("a")
        def getitem_c(self, idx):
            return torch.tensor(8.0)

    dataset = Forms(DatasetBaseConfig(dataset_normalizers={"a": HALVE, "b": [HALVE, HALVE]}))
    assert dataset[0] == {"index": 0, "a": 4, "b": 2, "c": 4}
    dataset.compute_statistics = True
    assert dataset[0] == {"index": 0, "a": 8, "b": 8, "c": 8}


def test_chain_is_looked_up_at_each_call():
    dataset = ramp(dataset_normalizers={"x": HALVE})
    dataset[4]
    dataset.normalizers["x"] = ComposePreProcess([torch.neg])
    assert dataset[4]["x"].tolist() == [-4, -4]


def test_missing_chain_is_logged_once_and_data_stays_raw(caplog):
    assert [sample["x"][0] for sample in ramp()] == list(range(10))
    assert caplog.messages == ["dataset_normalizers has no entry 'x', so that data stays raw."]


def test_unused_chain_is_named(caplog):
    ramp(dataset_normalizers={"x": HALVE})
    assert not caplog.messages
    ramp(dataset_normalizers={"xx": HALVE})
    assert caplog.messages == ["no getter with @with_normalizers applies the normalizer 'xx'. Did you mean 'x'?"]


def test_denormalize_refuses_an_unknown_key():
    with pytest.raises(KeyError, match=r"'xx'.*Did you mean 'x'"):
        ramp(dataset_normalizers={"x": HALVE}).denormalize("xx", torch.ones(2))


class Shared(Dataset):
    def __init__(self, dataset_config: DatasetBaseConfig):
        super().__init__(dataset_config)
        self.closed = []

    def pre_getitem(self, idx):
        return {"top": 12, "bottom": idx}

    def post_getitem(self, idx, pre):
        self.closed.append((idx, pre))

    def getitem_all(self, idx, **pre):
        return sorted(pre)

    def getitem_none(self, idx):
        return idx

    @with_normalizers
    def getitem_ratio(self, idx, bottom):
        return 12 // bottom


def test_getters_are_given_what_they_name_of_pre_getitem():
    dataset = Shared(DatasetBaseConfig())
    assert dataset[3] == {"index": 3, "all": ["bottom", "top"], "none": 3, "ratio": 4}
    assert dataset.read_properties(3, {"ratio"}) == {"ratio": 4}


def test_post_getitem_runs_when_a_getter_raises():
    dataset = Shared(DatasetBaseConfig())
    with pytest.raises(ZeroDivisionError):
        dataset[0]
    assert dataset.closed == [(0, {"top": 12, "bottom": 0})]


def test_pre_getitem_must_return_a_dict():
    dataset = ramp()
    dataset.pre_getitem = lambda idx: None
    with pytest.raises(TypeError, match="must return a dict, not NoneType"):
        dataset[0]


def test_pipeline_must_be_a_collator():
    dataset = ramp()
    assert dataset.pipeline is None
    dataset.pipeline = collator = Collator()
    assert dataset.pipeline is collator
    with pytest.raises(TypeError, match="must be a Collator"):
        dataset.pipeline = torch.stack


def test_statistics_are_read_as_floats(tmp_path, monkeypatch):
    assert ramp().fetch_statistics() is None
    monkeypatch.setattr(Ramp, "STATS_FILE", tmp_path / "statistics.yaml")
    Ramp.STATS_FILE.write_text("x_mean: [1, 2]\nx_std: 1e-3\n")
    assert repr(ramp().fetch_statistics()) == "{'x_mean': [1.0, 2.0], 'x_std': 0.001}"
    Ramp.STATS_FILE.write_text("x_mean: high\n")
    with pytest.raises(ValueError, match=r"statistics\.yaml must map names to numbers"):
        ramp()


def test_wrapped_dataset_survives_pickling():
    wrappers = [wrapper("Repeat", repetitions=2), wrapper("Shuffle", seed=1), wrapper("Subset", end_index=15)]
    dataset = ramp(dataset_normalizers={"x": HALVE}, excluded_properties=["y"], wrappers=wrappers)
    dataset.pipeline = Collator()
    copy = pickle.loads(pickle.dumps(dataset))
    assert torch.equal(copy.pipeline(list(copy))["x"], dataset.pipeline(list(dataset))["x"])


def test_container_shuffles_before_it_cuts():
    container = DataContainer({"first": ramp(), "second": ramp()})
    assert list(container.datasets) == ["first", "second"]
    assert container.get_dataset().dataset is container.datasets["first"]
    view = container.get_dataset("second", properties={"index"}, max_size=3, shuffle_seed=0)
    assert list(view) == [{"index": 4}, {"index": 6}, {"index": 2}]
    with pytest.raises(KeyError, match="Did you mean 'second'"):
        container.get_dataset("secnod")
