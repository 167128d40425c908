import pytest
import torch
from torch.utils.data import default_collate

from tests.checks.data_parts import Table, collated, config, only_failure, picture, row, table
from tests.checks.pipeline.parts import outcome

PICKLABLE = "pipeline::picklable[train]"


class Opened(Table):
    def __init__(self):
        super().__init__(row)
        self.lines = (line for line in ())


@pytest.mark.parametrize("section", [table(lambda i: row(i)), {"kind": Opened}], ids=["lambda", "generator"])
@pytest.mark.parametrize("pipeline", [{}, {"pipeline": {"kind": default_collate}}], ids=["alone", "with a collator"])
def test_a_dataset_that_cannot_be_pickled(section, pipeline):
    text = only_failure(PICKLABLE, config(section | pipeline, num_workers=2))
    assert text.startswith("the dataset cannot be sent")
    assert "at datasets.train.kind" in text


def test_a_lambda_as_the_collator():
    text = only_failure(PICKLABLE, collated(picture, lambda samples: torch.stack(samples), num_workers=2))
    assert text.startswith("the collate function cannot be sent")
    assert "at datasets.train.pipeline.kind" in text
    assert outcome(PICKLABLE, collated(picture, default_collate, num_workers=2)) == "passed"


class OpensLate(Table):
    def __getitem__(self, index):
        vars(self).setdefault("lines", (line for line in ()))
        return super().__getitem__(index)


def test_what_a_worker_opens_on_its_first_read():
    assert outcome(PICKLABLE, config({"kind": OpensLate, "args": {"read": row}}, num_workers=2)) == "passed"


def test_a_lambda_matters_only_with_workers():
    assert outcome(PICKLABLE, config(table(lambda i: row(i)))) == "n/a"
