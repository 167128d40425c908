"""What components written for the published framework rely on: import paths, the root config and `kind` lookup."""

import functools
import importlib
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any

import pytest
from pydantic import BaseModel, ValidationError

from noether.assembly.builder import Assembly
from noether.assembly.validation import validate
from noether.core import schemas
from noether.core.factory import DatasetFactory, Factory, class_constructor_from_class_path
from noether.core.schemas import BaseTrainerConfig, ConfigSchema, DatasetBaseConfig, ModelBaseConfig
from noether.core.schemas.lib import ConfiguredBy, Discriminated, resolve_config_class
from noether_base.config.loading import from_mapping
from noether_base.errors import ConfigError
from tests.adapters.projects import native

NATIVE = native.__name__
PATHS = dict(line.split(": ") for line in Path(__file__).with_name("import_paths.txt").read_text().splitlines())


@pytest.mark.parametrize("module", PATHS)
def test_import_path(module):
    assert [name for name in PATHS[module].split() if not hasattr(importlib.import_module(module), name)] == []


def test_every_reexported_config_exists():
    assert all(getattr(schemas, name) for name in dir(schemas))


class Quoted:
    def __init__(self, anything: "native.PointwiseConfig", other: "NeverImported" = None):  # noqa: F821
        self.config = anything


class Inherits(Quoted):
    def __init__(self, config, **kwargs):
        super().__init__(config)


@ConfiguredBy(native.PlayersConfig)
class Decorated(Quoted):
    pass


class InheritsTheDecorator(Decorated):
    pass


class Wrapped:
    @functools.wraps(Quoted.__init__)
    def __init__(self, *args):
        pass


class Unreadable:
    def __init__(self, size: "native.missing"):
        pass


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        (f"{NATIVE}.PointwiseConfig", native.PointwiseConfig),
        (f"{NATIVE}.Pointwise", native.PointwiseConfig),
        (f"{__name__}.Quoted", native.PointwiseConfig),
        (f"{__name__}.Inherits", native.PointwiseConfig),
        (f"{__name__}.Wrapped", native.PointwiseConfig),
        (f"{__name__}.Decorated", native.PlayersConfig),
        (f"{__name__}.InheritsTheDecorator", native.PlayersConfig),
    ],
)
def test_the_config_class_of_a_kind(kind, expected):
    assert resolve_config_class(kind, ModelBaseConfig) is expected


@pytest.mark.parametrize("kind", [f"{NATIVE}.Vague", f"{NATIVE}.Cloud", f"{__name__}.Unreadable"])
def test_a_kind_without_a_config_class_of_the_slot(kind):
    with pytest.raises(ValueError, match="is not configured by a ModelBaseConfig"):
        resolve_config_class(kind, ModelBaseConfig)


def test_discriminated_looks_up_dicts_only():
    class Holder(BaseModel):
        part: Annotated[Any, Discriminated(ModelBaseConfig)]

    assert Holder(part={"_target_": f"{NATIVE}.Pointwise", "inputs": 5}).model_dump()["part"]["inputs"] == 5
    assert Holder(part=7).part == 7
    with pytest.raises(ValidationError, match="no 'kind'"):
        Holder(part={"name": "a"})


def values(**changes):
    return {
        "datasets": {"clouds": {"kind": f"{NATIVE}.Cloud", "pipeline": {"kind": f"{NATIVE}.Thinning"}}},
        "model": {"kind": f"{NATIVE}.Pointwise", "inputs": 5},
        "trainer": {"kind": f"{NATIVE}.Regression", "effective_batch_size": 4, "max_epochs": 1},
        **changes,
    }


class Generic(ConfigSchema[native.PointwiseConfig, native.CloudConfig, BaseTrainerConfig]):
    note: str = ""


class Redeclared(ConfigSchema):
    model: native.PlayersConfig | native.PointwiseConfig
    datasets: dict[str, native.CloudConfig]
    trainer: Annotated[Any, Discriminated(BaseTrainerConfig)] = None
    note: str = ""


@pytest.mark.parametrize("schema", [Generic, Redeclared])
def test_a_schema_subclass_adds_keys_and_narrows_slots(schema):
    kind = f"{__name__}.{schema.__name__}"
    config = validate(from_mapping(values(config_schema_kind=kind, note="hello")))
    assert (type(config), config.config_schema_kind, config.note) == (schema, kind, "hello")
    assert Assembly(config).model().first.in_features == 5
    with pytest.raises(ConfigError) as caught:
        validate(from_mapping(values(config_schema_kind=kind, model={"kind": f"{NATIVE}.Pointwise", "inputs": "x"})))
    assert caught.value.at == ("model", "inputs")


def test_a_generic_schema_refuses_another_config_class():
    other = {"kind": f"{NATIVE}.Players", "name": "gan"}
    with pytest.raises(ConfigError, match="PointwiseConfig"):
        validate(from_mapping(values(config_schema_kind=f"{__name__}.Generic", model=other)))


def test_root_defaults_and_the_first_dataset_as_train(tmp_path):
    config = validate(from_mapping(values(output_path=str(tmp_path / "runs"), devices=0, tracker="disabled")))
    assert (config.seed, config.devices, config.num_workers, config.store_code_in_output) == (0, "0", None, True)
    assert type(config.trainer) is BaseTrainerConfig
    assert not config.output_path.exists()
    datasets = Assembly(config).data_container.datasets
    assert datasets["train"] is datasets["clouds"]


def test_a_dataset_needs_no_pipeline():
    config = validate(from_mapping(values(datasets={"train": {"kind": f"{NATIVE}.Cloud"}})))
    dataset = Assembly(config).data_container.datasets["train"]
    assert dataset.pipeline([dataset[0], dataset[1]])["index"].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("changes", "at", "words"),
    [
        ({"sede": 1}, ("sede",), "Did you mean 'seed'"),
        ({"accelerator": "cuda"}, ("accelerator",), "'gpu'"),
        ({"cudnn_benchmark": True, "cudnn_deterministic": True}, ("cudnn_benchmark",), "exclude each other"),
        ({"config_schema_kind": "pathlib.Path"}, ("config_schema_kind",), "not a ConfigSchema"),
        ({"datasets": {}}, ("datasets",), "no datasets"),
        ({"datamodule": "a.b"}, ("datamodule",), "only one"),
        ({"model": None}, ("trainer",), "needs a model"),
    ],
)
def test_a_wrong_root_key(changes, at, words):
    with pytest.raises(ConfigError) as caught:
        validate(from_mapping(values(**changes)))
    assert caught.value.at == at
    assert words in f"{caught.value} {caught.value.hint}"


def test_the_factory():
    factory, ready = Factory(), object()
    config, plain = native.PointwiseConfig(kind=f"{NATIVE}.Pointwise"), {"kind": "types.SimpleNamespace", "a": 1}
    assert factory.create(config, is_frozen=True).is_frozen
    assert factory.instantiate(config).model_config is config
    assert factory.create({"_target_": "types.SimpleNamespace"}, b=2) == SimpleNamespace(b=2)
    assert factory.create_list([None, ready, plain]) == [None, ready, SimpleNamespace(a=1)]
    assert factory.create_dict({"x": plain}) == {"x": SimpleNamespace(a=1)}
    assert class_constructor_from_class_path(f"{NATIVE}.Cloud") is native.Cloud


def test_the_dataset_factory_filters_and_wraps_but_attaches_no_pipeline():
    wrappers = [
        {"kind": "noether.data.SubsetWrapper", "end_index": 3},
        {"kind": "noether.data.RepeatWrapper", "repetitions": 2},
    ]
    section = values()["datasets"]["clouds"] | {"excluded_properties": ["y"], "wrappers": wrappers}
    dataset = DatasetFactory().create(resolve_config_class(section["kind"], DatasetBaseConfig)(**section))
    assert (len(dataset), set(dataset[4]), dataset[4]["index"], dataset.pipeline) == (6, {"index", "x"}, 1, None)
