"""`python -m pytest_noether.catalogue` prints docs/checks.md, from the docstrings of the checks."""

import inspect
import re
from itertools import groupby

from pytest_noether.checks import BUILT_IN
from pytest_noether.engine.registry import Check, checks_in

_INTRODUCTION = """\
# Checks

<!-- Made by `python -m pytest_noether.catalogue > docs/checks.md`. Edit the docstrings of the checks instead. -->

A test is called `<file>::<stage>::<check>[<subject>]`, where the subject is a dataset, a normalizer or a callback.
All checks are on by default, except those that need a [contract](contracts.md) or a training run.
A [script](scripts.md) makes its own; others need `--noether-train-smoke` for the stages `smoke` and `loop`.

## Outcomes

| Outcome | When | Shown as |
|---|---|---|
| passed | It looked, and the property holds. What is suspicious but unproven adds a warning. | a pass |
| failed | It found evidence that correct code does not give. | a failure |
| not applicable | The project has no such thing: no padding, no teacher, no workers. | counted apart as `n/a` |
| undecided | It applies, but could not tell: opaque or too few samples, or a blocked step. | a skip with the reason |
| internal error | pytest-noether's own code raised. | a skip, or under `--noether-strict` a failure |

A check is blocked only if something that it [needs](extending.md#add-a-check) cannot be had, such as a batch or a
finite loss. So unrelated bugs each give a failure. Where one cause trips several checks, one fails and the others name
it. To accept a finding, give it an [exemption](contracts.md#exemptions). [Accuracy](accuracy.md) has the measured catch
and false-alarm rates.

## The pool

The pool of a dataset is the samples that are read from it once, and that all checks share: both of its ends, then a
seeded spread over the rest. Of an `IterableDataset` it is the first samples. [`--noether-samples`](options.md) sets its
size, which is by default up to 1,024 samples.
"""
_PARTS = re.compile(r"(.+?)\s+Typical cause:\s(.+?)\s+Cannot see:\s(.+)", re.DOTALL)


def _entry(check: Check) -> str:
    parts = _PARTS.fullmatch(inspect.getdoc(check.function) or "")
    if parts is None:
        raise ValueError(f"the docstring of {check.id} needs a summary, `Typical cause:` and `Cannot see:`")
    proves, cause, blind = (" ".join(part.split()) for part in parts.groups())
    return f"### `{check.id}`\n\n{proves}\n\n- **Typical cause:** {cause}\n- **Cannot see:** {blind}\n"


def catalogue() -> str:
    blocks = [_INTRODUCTION]
    for stage, checks in groupby(checks_in(BUILT_IN), key=lambda check: check.stage):
        blocks += [f"## {stage}\n", *map(_entry, checks)]
    return "\n".join(blocks)


if __name__ == "__main__":
    print(catalogue(), end="")
