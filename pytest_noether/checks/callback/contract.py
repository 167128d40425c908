"""That what a callback returns for a batch keeps its declared and its recorded contract."""

from collections.abc import Iterator

from noether_base.errors import ConfigError
from pytest_noether.contracts import observations
from pytest_noether.contracts.declared import callback_names
from pytest_noether.contracts.sections import Section, earlier_contracts, held_to_contract
from pytest_noether.engine.findings import NotApplicable
from pytest_noether.engine.outline import Outline, Subject, each_callback
from pytest_noether.engine.registry import check
from pytest_noether.lab import Lab


def _callbacks_with_contract(outline: Outline) -> Iterator[Subject]:
    """What the built-in ones return is not recorded. A name that the text lacks may be any config class's default."""
    declared, subjects = outline.declared("callbacks"), list(each_callback(outline))
    names = {str(name) for name in declared} if isinstance(declared, dict) else set()
    is_open = outline.has_recording or not names <= {subject.name for subject in subjects}
    return (each for each in subjects if each.name in names or (is_open and not outline.is_built_in(each.key)))


@check("callback", per=_callbacks_with_contract, after=earlier_contracts("callback"))
def contract(lab: Lab, subject: Subject) -> str:
    """What `process_data` returns has the keys, dtypes, shapes and values of its contract.

    Typical cause: a renamed metric; a mean over the batch where each sample had a value.
    Cannot see: what `process_results` logs.
    """
    name = next((name for name in lab.declared.callbacks if name in callback_names(lab, subject)), subject.name)
    split = lab.shared_model().evaluator(subject.key).split
    if split is None:
        if name in lab.declared.callbacks:
            raise ConfigError(f"{name} reads no dataset, and so has no results", at=("contract", "callbacks", name))
        raise NotApplicable("it reads no dataset")
    section = Section(
        f"the result of {subject.name}",
        ("callbacks", subject.name),
        lambda each: observations.callback_results(each, subject),
        source=split if split in lab.outline.datasets else lab.training_set,
        declared_at=("callbacks", name),
    )
    return held_to_contract(lab, f"its results on {section.source}", section.check(lab))
