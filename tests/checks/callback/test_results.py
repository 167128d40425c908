import lightning
import pytest
import torch
from torch import nn

from tests.checks.callback.parts import using
from tests.checks.harness import fails, not_applicable, passes, warns
from tests.checks.small_runs import Error, Lit, lit


class KeyForSome(Error):
    def process_data(self, batch, **_):
        return {"mae": self.errors(batch), **({"last": batch["y"]} if len(batch["y"]) < 8 else {})}


class TypeForSome(Error):
    def process_data(self, batch, **_):
        return {"mae": self.errors(batch) if len(batch["y"]) == 8 else "short"}


class EmptyMean(Error):
    def process_data(self, batch, **_):
        return {"mae": self.errors(batch)[batch["y"][:, 0] > 100].mean()}


class Misreads(Error):
    def process_results(self, results, **_):
        self.writer.add_scalar("mae", results["mea"].mean())


class OutsideThePool(Error):
    def process_data(self, batch, **_):
        return {"mae": self.errors(batch)[batch["index"] < 0]}


class Precision(Error):
    def process_data(self, batch, **_):
        return {"hit": (batch["y"] > 0)[self.model(x=batch["x"]).abs() > 1.5]}


class OnceGood(Error):
    def process_data(self, batch, **_):
        errors = self.errors(batch)
        return {"mae": errors if errors.mean() < 0.15 else errors * torch.nan}


class NamedVal(Error):
    def process_data(self, batch, **_):
        return {"val/mae": self.errors(batch)}


@pytest.mark.parametrize(
    ("kind", "evidence"),
    [
        (KeyForSome, "the result for a batch of 4 gains the key 'last'"),
        (TypeForSome, "the result for a batch of 4 has other types"),
        (EmptyMean, "the metric 'mae' is not finite"),
        (Misreads, "KeyError: 'mea'"),
    ],
)
def test_faulty_results(kind, evidence):
    assert evidence in fails("callback::return_schema[it]", using(kind))


@pytest.mark.parametrize(
    ("config", "evidence"),
    [
        (using(Precision), "not finite for the untrained model"),
        (using(OnceGood), "not finite for the untrained model"),
        (using(OutsideThePool, val=2000, batch_size=32), "not finite on the 1024 samples tried"),
        (using(NamedVal, dataset_key="train"), "named after the dataset val, but dataset_key is train"),
    ],
)
def test_doubtful_results(config, evidence):
    assert evidence in warns("callback::return_schema[it]", config)


class FixedView(Error):
    def errors(self, batch):
        return super().errors(batch).view(8)


class DividesByTheBatchSize(Error):
    def process_data(self, batch, **_):
        return {"mae": self.errors(batch).sum() / 8}


class LitSums(Lit):
    def validation_step(self, batch, batch_idx):
        self.log("sum", self.loss(batch) * len(batch["y"]))


class LitCounts(Lit):
    def validation_step(self, batch, batch_idx):
        return {"loss": self.loss(batch), "count": batch["y"].isfinite().sum()}


def test_a_count_is_no_average():
    assert passes("callback::short_batch[validation_step]", lit(LitCounts)) == []


def test_the_short_batch():
    assert "for a last batch of 4 after one of 8" in fails("callback::short_batch[it]", using(FixedView, val=16))
    assert "counts a last batch of 4 as if it held 8" in fails(
        "callback::short_batch[it]", using(DividesByTheBatchSize)
    )
    assert "unless it is meant as a sum" in warns("callback::short_batch[validation_step]", lit(LitSums))


def padded(samples):
    parts = zip(*((x, x.sum(1, keepdim=True), torch.ones(len(x), 1)) for x in samples), strict=True)
    values = (nn.utils.rnn.pad_sequence(list(part), batch_first=True) for part in parts)
    return dict(zip(("x", "y", "mask"), values, strict=True))


class Ragged(lightning.LightningDataModule):
    def train_dataloader(self):
        generator = torch.Generator().manual_seed(0)
        samples = [torch.randn(2 + number % 7, 3, generator=generator) for number in range(32)]
        return torch.utils.data.DataLoader(samples, batch_size=8, collate_fn=padded)

    def val_dataloader(self):
        return self.train_dataloader()


class RealLength(Lit):
    def loss(self, batch):
        return ((self(batch["x"]) - batch["y"]).square() * batch["mask"]).sum() / batch["mask"].sum()

    def divisor(self, mask):
        return mask.sum()

    def validation_step(self, batch, batch_idx):
        errors = (self(batch["x"]) - batch["y"]).abs() * batch["mask"]
        self.log_dict({"mae": errors.sum() / self.divisor(batch["mask"]), "filled": batch["mask"].mean()})


class PaddedLength(RealLength):
    def divisor(self, mask):
        return mask.numel()


def test_a_metric_that_divides_by_the_padded_length():
    test, config = "callback::padded_length[validation_step]", {"datamodule": {"kind": Ragged}, "trainer": {}}
    assert "'mae' counts the padding" in fails(test, {**config, "model": {"kind": PaddedLength}})
    assert passes(test, {**config, "model": {"kind": RealLength}}) == []


def test_an_average_over_the_samples_seen():
    assert passes("callback::short_batch[it]", using(Error)) == []


def test_batches_without_padding():
    assert "no padded batches" in not_applicable("callback::padded_length[it]", using(Error))
