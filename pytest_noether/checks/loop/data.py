"""That training goes through its data and its random numbers, and that evaluation has data of its own."""

import itertools
from collections import Counter

from noether_base.config.splits import names_evaluation, names_training
from pytest_noether.analysis.evaluations import Pass, evaluations, repeated, require_evaluations
from pytest_noether.analysis.loops import OFTEN, at, loop_of, violation, with_updates
from pytest_noether.analysis.printed import text_after
from pytest_noether.engine.findings import NotApplicable, Undecided
from pytest_noether.engine.outline import is_script
from pytest_noether.engine.registry import check
from pytest_noether.lab import Lab
from pytest_noether.loops import Epoch, Forward, Loader, LoopRecord

_MANY_BATCHES, _MANY_INDICES, _MANY_ROWS = 4, 12, 8
"""With fewer, a repeat may be chance."""
_SHARED, _ALL = 0.2, 0.9
"""Shares of the evaluated samples. Datasets have a few duplicates by nature."""


def _training_epochs(record: LoopRecord) -> list[Epoch]:
    if not record.training_epochs:
        raise NotApplicable("no DataLoader's batches lead to a backward pass")
    return record.training_epochs


def _require_several_batches(record: LoopRecord, loader: Loader, reached: list[Forward]) -> None:
    own = [epoch for epoch in record.epochs if epoch.loader is loader]
    sites = {each.site for each in reached if each.epoch in own and not each.sources}
    forwards = [each for each in reached if own[0].time < each.time and each.site in sites]
    steps, inputs = len({each.updates_before for each in forwards}), {(each.site, each.inputs) for each in forwards}
    is_telling = steps >= _MANY_BATCHES and (record.is_complete or sum(each.batches for each in own) >= _MANY_BATCHES)
    if is_telling and len(inputs) == len(sites) and loader.length != 1 and forwards[0].inputs != hash(()):
        summary = f"all {steps} updates train on the same batch, of the {loader.length or 'many'} that the loader holds"
        hint = "Loop over the loader, or make its iterator once, and give the model the loop's own variables."
        raise violation(forwards[0].site, summary, hint, [f"the loader is read{at(own[0].site)}"])
    whole = [epoch for epoch in own if epoch.is_whole and epoch.batches >= _MANY_BATCHES]
    order = [each.batch for each in forwards if each.epoch in whole and each.site == forwards[0].site]
    if len({each.batch for each in reached if each.epoch in whole}) == 1:
        summary = f"only one of the {whole[0].batches} batches of an epoch leads to a backward pass"
        raise violation(record.backwards[0].site, summary, "Look at the indentation of the step.")
    is_replayed = len(own) == len(whole) == 1 and order[: 3 * whole[0].batches] == [*range(whole[0].batches)] * 3
    if is_replayed and loader.shuffles and not loader.cut_to:
        summary = (
            "a loader that shuffles is read once, and its batches are then trained on over and over, in that order"
        )
        raise violation(own[0].site, summary, "itertools.cycle and list keep the first pass. Start the loader anew.")


@check("loop", when=is_script, after=["dataset::variety", "loop::fresh_loss", "loop::applies_gradients"])
def every_batch(lab: Lab) -> str:
    """Training uses the batches that its loader holds, and not the same ones over and over.

    Typical cause: `next(iter(loader))`; `itertools.cycle`; a step that is indented out of the loop.
    Cannot see: batches that no DataLoader makes.
    """
    record = loop_of(lab)
    epochs, reached = _training_epochs(record), [each for backward in record.backwards for each in backward.forwards]
    for loader in dict.fromkeys(epoch.loader for epoch in epochs):
        _require_several_batches(record, loader, reached)
    return f"{sum(epoch.batches for epoch in epochs)} batches in {len(epochs)} epochs"


def _repeating_updates(record: LoopRecord, stream: int) -> tuple[int, int]:
    """For the optimizer with most: the updates that draw random numbers and end in an earlier state, and all."""
    counts = [(0, 0)]
    for optimizer in dict.fromkeys(each.optimizer for each in record.updates):
        updates, seen, repeats = record.updates_of(optimizer), set[int](), 0
        for earlier, update in itertools.pairwise(updates):
            seen.add(earlier.random_state[stream])
            has_drawn = update.random_state[stream] != earlier.random_state[stream] or (update.drew and not stream)
            repeats += has_drawn and update.random_state[stream] in seen
        counts.append((repeats, len(updates)))
    return max(counts)


@check("loop", when=is_script, after=["pipeline::fresh_randomness"])
def fresh_draws(lab: Lab) -> str:
    """Each epoch and each update has random numbers of its own, and a loader that shuffles gives a new order.

    Typical cause: `torch.manual_seed` inside the loop or in the evaluation; a `DistributedSampler` without `set_epoch`.
    Cannot see: generators that the script makes itself, unless they order the batches.
    """
    record = with_updates(lab)
    by_optimizer = {each.epoch: each.update.optimizer for each in record.trained if each.update}
    shuffled = [each for each in record.training_epochs if each.loader.shuffles and len(each.indices) >= _MANY_INDICES]
    hint = "Seed once, before the loop. For repeatable evaluation, use a torch.Generator or torch.random.fork_rng()."
    for stream, name in enumerate(("torch", "NumPy")):
        repeats, updates = _repeating_updates(record, stream)
        if repeats >= OFTEN and 4 * repeats >= updates:
            summary = f"{repeats} of {updates} updates draw the same random numbers from {name} as an earlier one"
            raise violation(record.seed_sites[-1] if record.seed_sites else record.updates[0].site, summary, hint)
    for earlier, later in itertools.pairwise(shuffled):
        is_one_run = earlier.loader is later.loader and by_optimizer.get(earlier) is by_optimizer.get(later)
        if is_one_run and earlier.indices == later.indices:
            hint = "Call sampler.set_epoch(epoch) before each epoch." if earlier.loader.has_set_epoch else hint
            found = [f"both begin with the indices {', '.join(map(str, later.indices[:6]))}"]
            raise violation(later.site, "a loader that shuffles gives the same order in two epochs", hint, found)
    return f"the random state of {len(record.updates)} updates, and the order of {len(shuffled)} epochs"


def _is_idle(earlier: Pass, later: Pass) -> bool:
    """Whether the loop went round without training: `train()` was called, and the same inputs meet the same weights."""
    one, other = earlier.forwards[-1], later.forwards[0]
    is_same = Counter(each.inputs for each in earlier.forwards) == Counter(each.inputs for each in later.forwards)
    is_unchanged = 0 < one.updates_before == other.updates_before and one.model is other.model and other.weights is None
    return is_same and is_unchanged and one.trains_before < other.trains_before


@check("loop", when=is_script)
def every_epoch(lab: Lab) -> str:
    """Later epochs have batches too.

    Typical cause: a generator, an `iter`, a `zip` or an `enumerate` that is made once, outside the loop over epochs.
    Cannot see: an epoch that does not start a DataLoader anew, unless it calls `train()` and ends in an evaluation.
    """
    record = loop_of(lab)
    hint = "An iterator is used up after one pass. Make it anew in each epoch."
    training = record.training_loaders
    for epoch in (each for each in record.epochs if each.loader in training and each.is_finished and not each.batches):
        raise violation(epoch.site, "the training loader gives no batch in a later epoch", hint)
    series = repeated(evaluations(record))
    for passes in series:
        if (idle := sum(itertools.starmap(_is_idle, itertools.pairwise(passes)))) >= OFTEN:
            summary = f"{idle} of {len(passes)} epochs make no update, so their evaluations repeat the one before"
            raise violation(record.backwards[0].site, summary, hint, [f"the evaluation is{at(passes[0].site)}"])
    if (epochs := max([len(record.training_epochs), *map(len, series)])) < 2:
        has_no_more = record.is_complete or not (epochs or record.may_evaluate_later)
        raise (NotApplicable if has_no_more else Undecided)("the run does not come to a second epoch")
    return f"{epochs} epochs"


def _trained_share(record: LoopRecord, evaluation: Pass) -> float | None:
    """Of its samples. `None` if they cannot be recognised."""
    rows = {row for each in evaluation.with_sources for row in each.rows}
    trained = [
        each for each in record.trained if each.time < evaluation.time and each.model is evaluation.forwards[0].model
    ]
    if evaluation.loader and any(each.epoch and each.epoch.loader in evaluation.loader.views for each in trained):
        return 1.0
    is_whole_graph = len({each.inputs for each in trained}) == 1 and evaluation.forwards[0].inputs == trained[0].inputs
    seen = {row for each in trained for row in each.rows}
    if len(rows) < _MANY_ROWS or not seen or is_whole_graph or rows > seen:  # all the data, to be cut up afterwards
        return None
    if evaluation.loader is None and names_training(text_after(record, evaluation)):  # one line may read both splits
        parts = [set(each.rows) for each in evaluation.with_sources if len(each.rows) >= _MANY_ROWS]
        rows = next((each for each in parts if not each & seen), rows)
    return len(rows & seen) / len(rows)


@check("loop", when=is_script, after=["dataset::disjoint", "loop::evaluation_untrained"])
def held_out(lab: Lab) -> str:
    """Some evaluation is on samples that the model has not trained on.

    Typical cause: the validation loader is built from the training set; two splits are cut from different shuffles.
    Cannot see: samples that are augmented, or are tokens. Scoring only the training set is fine unless the script
    prints that as validation or test.
    """
    record = with_updates(lab)
    shares = {
        each: _trained_share(record, each) for each in (passes[-1] for passes in repeated(require_evaluations(record)))
    }
    if not (known := {each: share for each, share in shares.items() if share is not None}):
        raise NotApplicable("the evaluated inputs cannot be recognised by their values")
    hint = (
        "Its metrics will flatter the model. Cut the splits from one order, and evaluate the one that does not train."
    )
    for evaluation, share in known.items():
        text, is_alone = text_after(record, evaluation), len(known) == len(shares) and min(known.values()) > _SHARED
        text += f" {epoch.name}" if (epoch := evaluation.forwards[0].epoch) else ""
        is_called_held_out = any(names_evaluation(word) for word in text.replace("/", " ").split())
        is_scored = bool(evaluation.metrics or evaluation.loader)
        is_claimed = is_called_held_out and (is_alone or (share < _ALL and not names_training(text)))
        if (share > _SHARED and is_claimed) or (is_alone and share < _ALL and record.has_seen_all and is_scored):
            raise violation(evaluation.site, f"{share:.0%} of the evaluated samples have been trained on", hint)
    return f"{min(known.values()):.0%} of the samples of an evaluation have been trained on"
