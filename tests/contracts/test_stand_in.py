import re
import shutil

import pytest
import torch
import yaml

from noether_base.config.loading import load
from pytest_noether.contracts.summaries import rough, summarise
from pytest_noether.engine.settings import Settings
from pytest_noether.lab import Lab
from tests.contracts.parts import BUILT, Clouds, GraphBatch
from tests.contracts.runs import CLOUDS, ERROR, PARTS, changed

LIGHTNING = "tests.contracts.lightning_parts"


def project(dataset, collate, model, loss, **trainer):
    return {
        "datasets": {
            "train": {"kind": f"{PARTS}.{dataset}"} | ({"pipeline": {"kind": f"{PARTS}.{collate}"}} if collate else {})
        },
        "model": {"kind": f"{PARTS}.{model}", "optimizer_config": {"kind": "torch.optim.Adam", "lr": 0.01}},
        "trainer": {"loss": {"kind": f"torch.nn.{loss}"}, **trainer},
    }


PADDED = changed(CLOUDS, trainer__callbacks=[ERROR])
GRAPHS = project("Graphs", "join", "GraphNet", "BCEWithLogitsLoss", target_properties=["label"])
TUPLES = project("Pairs", None, "Pointwise", "MSELoss")
HEALTHY = {
    "padded": PADDED,
    "left-padded": changed(PADDED, datasets__train__pipeline__side="left"),
    "concatenated": GRAPHS,
    "sorted": project("Sentences", "longest_first", "Reader", "CrossEntropyLoss"),
    "tuples": TUPLES,
    "stream": changed(CLOUDS, datasets__train__kind=f"{PARTS}.Stream"),
    "component": changed(
        CLOUDS, model__kind=f"{PARTS}.Component", model__name="net", model__forward_properties=["x", "mask"]
    ),
    "lightning": {"datamodule": {"kind": f"{LIGHTNING}.DataWithValidation"}, "model": {"kind": f"{LIGHTNING}.Module"}},
    "lightning without validation": {
        "datamodule": {"kind": f"{LIGHTNING}.Data"},
        "model": {"kind": f"{LIGHTNING}.Module"},
    },
}


def stand_in(folder, config, *only, **options):
    return folder.run(changed(config, requires={"paths": ["absent-folder"]}), *only, stand_in=True, **options)


@pytest.mark.parametrize("config", HEALTHY.values(), ids=HEALTHY)
def test_the_later_stages_pass_on_generated_batches_and_no_dataset_is_built(folder, config):
    folder.record(config)
    BUILT.clear()
    outcome = stand_in(folder, config, train_smoke=True, strict=True)
    outcome.passed(
        "model::independence", "model::contract", "trainer::gradient_coverage", "optimizer::updates", "smoke::trains"
    )
    assert not BUILT
    for name, verdict in outcome.items():
        stage = name.partition("::")[0]
        assert verdict.stand_in == (verdict.outcome == "passed" and stage != "config")
        assert verdict.outcome == "undecided" or stage not in ("dataset", "pipeline")
    assert outcome["trainer::labels_in_range"].reason.startswith("requires the path absent-folder")


@pytest.mark.parametrize(
    ("changes", "test"),
    [
        ({"model__masked": False}, "model::independence"),
        ({"model__width": 9}, "model::contract"),
        ({"model__optimizer_config__lr": 1e4}, "smoke::"),
    ],
)
def test_faults_are_found_on_generated_batches(folder, changes, test):
    folder.record(PADDED)
    outcome = stand_in(folder, changed(PADDED, **changes), train_smoke=test == "smoke::")
    (name,) = outcome.failures
    assert name.startswith(test) and outcome[name].stand_in


def test_generated_graphs_have_the_layout_of_real_ones(folder):
    folder.record(GRAPHS)
    lab = Lab(load(folder.config, ["++requires.paths=[absent-folder]"]), Settings(stand_in=True))
    batch = lab.batch(size=5)
    assert isinstance(batch, GraphBatch) and batch.graphs == len(batch.names) == 5
    assert batch.ptr.diff().tolist() == batch.owner.bincount().tolist()
    assert torch.equal(*batch.owner[batch.edges]) and (batch.edges[0] != batch.edges[1]).all()
    assert batch.label.dtype is torch.float32 and set(lab.batch(size=24).label.tolist()) == {0, 1}
    assert "mol" not in folder.contract.read_text()


def test_no_real_value_is_recorded_and_the_scale_is_kept(folder):
    recipe = folder.record(changed(CLOUDS, datasets__train__shift=3.3))["stand_in"]["train"]
    assert (recipe["fields"]["x"]["mean"], recipe["fields"]["x"]["scale"]) == (3, 0.9)
    assert not re.search(r"\d\.\d*[1-9]\d*[1-9]", folder.contract.read_text().partition("\nstand_in:")[2])
    lab = Lab(load(folder.config, ["++requires.paths=[absent-folder]"]), Settings(stand_in=True))
    made_up = torch.cat(lab.pool().columns["x"])
    assert made_up.mean() == pytest.approx(3, abs=0.3)
    assert not torch.isin(made_up, torch.cat([Clouds(shift=3.3)[index]["x"] for index in range(24)])).any()


@pytest.mark.parametrize("number", [0.25, 1.5, 0.95, 350.0])
def test_the_last_bits_do_not_decide_a_rough_number(number):
    assert rough(number * (1 - 1e-6)) == rough(number * (1 + 1e-6))


@pytest.mark.parametrize(
    ("rows", "summary"),
    [
        ([[-100, 3, 7]], {"range": [3, 7]}),
        ([[0, 1, 20, 255]], {"range": [0, 20]}),
        ([[104729, 130003, 151121]], {"range": [110000, 150000]}),
        ([[1, 1, 0], [1, 0, 0]], {"range": [0, 1], "rows": "ones_first"}),
        ([[0.2, 0.8], [0.5, 0.5]], {"rows": "distribution"}),
        ([[0.31, 0.52, float("nan")]], {"mean": 0.4, "scale": 0.1, "limits": [0, 1]}),
    ],
)
def test_summaries(rows, summary):
    assert summarise([torch.tensor([row]) for row in rows]) == summary


@pytest.mark.parametrize("strict", [False, True])
def test_without_a_recording_it_fails_once_and_says_what_to_do(folder, strict):
    (text,) = stand_in(folder, CLOUDS, strict=strict).failures.values()
    assert "absent-folder, which does not exist, and has no contract" in text and "--noether-record" in text


def test_where_the_data_is_there_the_flag_changes_nothing(folder):
    folder.record(CLOUDS)
    outcome = folder.run(changed(CLOUDS, requires={"paths": ["."]}), stand_in=True).passed("dataset::contract[train]")
    assert not any(verdict.stand_in for verdict in outcome.values())


def test_only_the_models_part_is_recorded_from_generated_batches(folder):
    before = folder.record(PADDED)
    stand_in(folder, changed(PADDED, model__width=9), record=True).passed("config::record")
    after = yaml.safe_load(folder.contract.read_text())
    assert [key for key in before if before[key] != after[key]] == ["behaviour", "parameters"]


def test_without_the_data_or_a_stand_in_nothing_is_recorded(folder):
    verdict = folder.run(changed(CLOUDS, requires={"paths": ["absent-folder"]}), record=True)["config::record"]
    assert verdict.outcome == "undecided" and "config::record did not run" in verdict.warnings[0]
    assert not folder.contract.exists()


def test_code_that_reads_the_real_dataset_skips_and_the_rest_runs(folder):
    config = changed(CLOUDS, trainer__callbacks=[ERROR | {"reads": "shift"}])
    folder.record(config)
    verdict = stand_in(folder, config, train_smoke=True).passed("optimizer::updates")["callback::return_schema[Error]"]
    assert verdict.unmet and verdict.reason == "reads 'shift' of the real dataset"


def test_the_real_normalizers_stay_at_hand(folder):
    normalizer = {"kind": "noether.data.preprocessors.normalizers.MeanStdNormalization", "mean": 2.0, "std": 1.0}
    folder.record(changed(CLOUDS, datasets__train__shift=2.0, datasets__train__dataset_normalizers={"x": normalizer}))
    lab = Lab(load(folder.config, ["++requires.paths=[absent-folder]"]), Settings(stand_in=True))
    assert lab.dataset("train").denormalize("x", torch.zeros(1)).tolist() == [2]


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        (
            {"datasets__train__pipeline": {"kind": f"{PARTS}.as_lists"}},
            "'xs.*' is a kind of value that cannot be made up",
        ),
        ({"datasets__train__ordered": True, "model__needs_order": True}, "no finite loss"),
    ],
)
def test_data_that_cannot_be_imitated_skips_and_raises_no_alarm(folder, changes, reason):
    config = changed(TUPLES, **changes)
    assert reason in folder.record(config)["stand_in"]["train"]["unavailable"]
    verdict = stand_in(folder, config).passed()["trainer::finite_loss"]
    assert verdict.unmet and reason in verdict.reason


def test_an_exemption_is_not_stale_because_generated_batches_pass(folder):
    folder.record(CLOUDS)
    stand_in(folder, changed(CLOUDS, expected_failures={"trainer::finite_loss": "one scan is empty"})).passed(
        "trainer::finite_loss"
    )


def test_a_damaged_recording_is_one_failure(folder):
    folder.contract.write_text("version: 9")
    assert stand_in(folder, CLOUDS).only_failure("config::recorded")


def test_statistics_that_are_missing_with_the_data_do_not_stop_the_model(folder, monkeypatch):
    monkeypatch.chdir(folder.path)
    statistics = folder.path / "absent-folder" / "statistics.yaml"
    statistics.parent.mkdir()
    statistics.write_text("x_mean: 0")
    dataset = {"kind": f"{PARTS}.Measured", "pipeline": {"kind": "noether.data.MultiStagePipeline"}}
    config = {"datasets": {"train": dataset}, "model": {"kind": f"{PARTS}.Exportable"}}
    folder.record(config)
    shutil.rmtree(statistics.parent)
    stand_in(folder, config).passed("model::output_keys", "model::contract")
