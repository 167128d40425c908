"""A long run is cut short, and nothing is concluded from that."""

import re

import pytest

from tests.scripts.project import EVALUATE, HELD_OUT, STEP, script

HUGE = """
class Huge(torch.utils.data.Dataset):
    def __len__(self):
        return 10**9

    def __getitem__(self, index):
        x = torch.randn(4, generator=torch.Generator().manual_seed(index))
        return x, x.sum(0, keepdim=True)

loader = DataLoader(Huge(), 8, sampler=torch.utils.data.RandomSampler(Huge(), replacement=True))
"""
OWN_PROCESS = """
def collate(batch, process=os.getpid()):
    assert os.getpid() == process
    return torch.utils.data.default_collate(batch)

loader = DataLoader(samples(64), 8, shuffle=True, num_workers=2, persistent_workers=True, collate_fn=collate)
"""
LONG = "DataLoader(samples(33 * 8), 8, shuffle=True)"
WIDE = "nn.Sequential(nn.Linear(4, 1000), nn.Tanh(), nn.Linear(1000, 1000), nn.Tanh(), nn.Linear(1000, 1))"


@pytest.fixture(scope="module")
def run(shared):
    shared.add("million", script(epochs=10**6, before=HELD_OUT, after=EVALUATE))
    shared.add("huge", script(before=HUGE + HELD_OUT, each_epoch=EVALUATE))
    shared.add("whole", script(loader="DataLoader(samples(32 * 8), 8, shuffle=True)"))
    shared.add("cut", script(loader=LONG, after="assert len(loader) == 17"))
    shared.add("counts", script(loader=LONG, after="assert len(loader) == 33, 'batches are missing'"))
    shared.add("dies", script(loader=LONG, after="if len(loader) < 33:\n    os._exit(2)"))
    shared.add("broken", script(loader=LONG, after="1 / 0"))
    shared.add("workers", script(before=OWN_PROCESS))
    shared.add("large", script(before="teacher = nn.Linear(5000, 4001, device='meta')"))
    smaller = f"{STEP}\nassert 2 <= len(inputs) < 2000"
    shared.add("heavy", script(smaller, model=WIDE, loader="DataLoader(samples(4000), 2000, shuffle=True)", epochs=1))
    fixed = f"{STEP}\ninputs.view(1100, 4)"
    shared.add(
        "fixed", script(fixed, model=WIDE, loader="DataLoader(samples(1100 * 40), 1100, shuffle=True)", epochs=1)
    )
    return shared.run("-k", "loop or million or huge")


def test_a_million_epochs_are_stopped(run):
    assert run.found("million").startswith("2400 updates and 0 evaluations, then it was stopped")


def test_the_checks_that_need_an_evaluation_are_named_as_undecided(run):
    for check in ("loop::evaluates_trained", "dataset::disjoint[val]"):
        result = run.of("million")[check]
        assert result.outcome == "skipped"
        assert "stopped before any evaluation. Give it arguments" in result.reason
    assert re.search(r"million \[.*loop.*\]: the script was stopped before any evaluation", run.text)


def test_a_huge_dataset_reaches_its_evaluations(run):
    found = run.found("huge")
    assert found.startswith("34 updates and 2 evaluations, until its end")
    assert "training loader of 125000000 batches, cut to 17" in found


@pytest.mark.parametrize(("name", "updates"), [("whole", 64), ("cut", 34), ("large", 6), ("workers", 16)])
def test_the_length_of_an_epoch(run, name, updates):
    assert run.found(name).startswith(f"{updates} updates")


def test_heavy_batches_hold_fewer_samples(run):
    assert "with smaller batches" in run.found("heavy")


def test_a_crash_that_the_shortening_causes_is_no_failure(run):
    results = run.of("counts")
    assert not run.failures("counts")
    assert "with shortened ones the script crashes: AssertionError: batches are missing" in results["loop::runs"].reason
    assert results["loop::clears_gradients"].saw == "the gradients of 66 updates"


def test_a_death_that_the_shortening_causes_is_no_failure(run):
    assert "with shortened ones the process ends abruptly" in run.of("dies")["loop::runs"].reason


def test_a_script_that_needs_its_batch_size_keeps_that_and_has_fewer_batches(run):
    assert "cut to 17 at" in run.found("fixed")


def test_a_crash_that_stays_with_whole_loaders_is_one(run):
    assert run.only_failure("broken", "loop::runs").startswith("the script crashes: ZeroDivisionError")
