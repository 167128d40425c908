"""That rows of token ids start, end and are labelled as their model expects."""

from collections.abc import Sequence

import torch

from noether_base import tree
from pytest_noether.analysis.tokens import IGNORED, Row, Tokens, tokens_of
from pytest_noether.engine.findings import NotApplicable, Undecided, Violation, probing
from pytest_noether.engine.registry import check
from pytest_noether.lab import Lab
from pytest_noether.project import MODEL_KEY

_FEWEST_ROWS = 4
"""With fewer, what all of them share may be chance."""
_AFTER = ["pipeline::masks", "pipeline::intact"]


def _require_true_mask(tokens: Tokens) -> None:
    """The end of a text may double as padding, and is then rightly attended to."""
    for pad in tokens.ids_of("pad") - tokens.ids_of("eos", "sep"):
        runs = [(row.ids == pad, row.mask != 0) for row in tokens.rows if row.mask is not None]
        runs = [(is_pad, mask) for is_pad, mask in runs if is_pad[-2:].all() != is_pad[:2].all()]
        if len(runs) < _FEWEST_ROWS or any((is_pad[1:] != is_pad[:-1]).sum() > 1 for is_pad, _ in runs):
            continue
        if all(torch.equal(is_pad, mask) for is_pad, mask in runs):
            hint = "It is 1 at the tokens that count, unlike torch's key_padding_mask."
            raise Violation(f"attention_mask is 1 at the padding token {pad}, and 0 at the text", hint=hint)
        if all(mask.all() for _, mask in runs):
            hint = "Pad the mask with 0 where the ids are padded."
            raise Violation(f"attention_mask is 1 at the padding token {pad} in {len(runs)} rows", hint=hint)


def _require_one_start(tokens: Tokens, rows: Sequence[Row]) -> None:
    for start in tokens.ids_of("bos", "cls"):
        if len(rows) >= _FEWEST_ROWS and all((row.ids[:3] == start).tolist() == [True, True, False] for row in rows):
            hint = "A template and the tokenizer may each add one. Pass add_special_tokens=False after a template."
            raise Violation(f"all {len(rows)} rows start with the start token {start} twice", hint=hint)


def _require_one_decoder_start(tokens: Tokens, batch: object) -> None:
    fields = tree.tensors(batch)
    if "labels" in fields and "decoder_input_ids" not in fields and fields["labels"].ndim == 2:
        for start in (each for each in tokens.ids_of("decoder_start") if (fields["labels"][:, 0] == each).all()):
            summary = f"the labels start with the decoder's start token {start}, which the model puts before them again"
            raise Violation(summary, hint="Cut it off the labels.")


@check("pipeline", needs=["batches"], after=_AFTER, real_data=True)
def special_tokens(lab: Lab) -> str:
    """A row has one start token, and its `attention_mask` leaves out just the padding token.

    Typical cause: a chat template and the tokenizer both add the start token; a mask of ones, or an inverted one.
    Cannot see: batches without `input_ids`, and ids that neither the model's config nor the collator's tokenizer names.
    """
    tokens = tokens_of(lab)
    if not (ids := tokens.ids_of("bos", "cls", "decoder_start", "pad")):
        raise NotApplicable("nothing names a start or a padding token")
    if len(lab.pool()) < _FEWEST_ROWS:
        raise Undecided("there are too few rows")
    _require_one_decoder_start(tokens, lab.batch())
    _require_true_mask(tokens)
    _require_one_start(tokens, [row.attended for row in tokens.rows])
    return f"the ids {sorted(ids)} in {len(tokens.rows) or lab.batch_size} rows"


def _is_the_text(row: Row) -> bool:
    return row.labels is not None and bool(((row.labels == row.ids) | (row.labels == IGNORED)).all())


def _require_an_end(tokens: Tokens, rows: Sequence[tuple[torch.Tensor, list[int]]]) -> None:
    """A chat may end its turns with a special token of its own."""
    ends = tokens.ids_of("eos")
    stops = ends | set(getattr(tokens.tokenizer, "added_tokens_decoder", ())) - tokens.ids_of("unk")
    cut = [ids for ids, scored in rows if ids[scored[-1] + 1 :][:1].tolist() in ([end] for end in ends)]
    is_learnt = any(int(ids[scored[-1]]) in stops or ends & set(ids[scored[1:]].tolist()) for ids, scored in rows)
    if len(cut) >= _FEWEST_ROWS and not is_learnt:
        raise Violation(
            f"the end token follows the labels in {len(cut)} of {len(rows)} rows, but is never a label itself",
            hint="The model never learns to stop. If that token also pads, mask the labels by attention_mask.",
        )
    # Answers of one length need no end, and a last token that is always the same may be one.
    answers = [(len(scored), int(ids[scored[-1]])) for ids, scored in rows if scored[0] > 1]
    are_open = len(answers) == len(rows) and all(len(set(column)) > 1 for column in zip(*answers, strict=True))
    is_cut_off = len({len(ids) for ids, _ in rows}) == 1
    if ends and are_open and not is_learnt and not is_cut_off:
        summary = f"none of {len(rows)} answers ends in the end token {min(ends)}"
        raise Violation(summary, hint="The model never learns to stop. Append it to each answer, and to its labels.")


def _require_the_answer(rows: Sequence[tuple[torch.Tensor, list[int]]]) -> None:
    # Padding that no mask marks is one token over and over.
    if all(scored[0] <= 1 and len(ids[scored[-1] + 1 :].unique()) > 1 for ids, scored in rows):
        raise Violation(
            f"in all {len(rows)} rows the start of the text is scored, and its end is not",
            hint=f"The prompt may be scored in place of its answer. Give the prompt's labels {IGNORED}.",
        )


@check("pipeline", needs=["batches"], after=[*_AFTER, "pipeline::special_tokens"], real_data=True)
def text_labels(lab: Lab) -> str:
    """Labels that repeat the text score its answer, and the end token after that.

    Typical cause: labels are masked by the padding id, which is also the end token; the mask of the prompt is inverted.
    Cannot see: a missing end token in texts that have no prompt, and batches without `input_ids` and `labels`.
    """
    tokens = tokens_of(lab)
    if not tokens.rows or not all(_is_the_text(row.attended) for row in tokens.rows):
        raise NotApplicable("the labels are not the text itself")
    labelled = [(row.ids, row.labels) for each in tokens.rows if (row := each.attended).labels is not None]
    rows = [(ids, scored) for ids, labels in labelled if (scored := (labels != IGNORED).nonzero()[:, 0].tolist())]
    if len(rows) < _FEWEST_ROWS:
        raise Undecided("too few rows have labels")
    _require_the_answer(rows)
    _require_an_end(tokens, rows)
    return f"the labels of {len(rows)} rows"


def _is_only_padded(row: Row, own: torch.Tensor) -> bool:
    """Whether a sample's labels start at the first token of its row, which a special token's would not."""
    labels = row.attended.labels
    return labels is not None and labels[: own.numel()].tolist() == own.flatten()[: len(labels)].tolist()


@check("pipeline", needs=["batches"], after=_AFTER, real_data=True)
def token_labels(lab: Lab) -> str:
    """Where each token has a label, a sample has as many labels as tokens before they are padded.

    Typical cause: one tag for each word, and a tokenizer that cuts words into pieces or adds special tokens.
    Cannot see: samples that are padded already. An encoder-decoder's labels have a length of their own.
    """
    tokens, columns = tokens_of(lab), lab.pool().columns
    if tokens.model is None or getattr(tokens.model.config, "is_encoder_decoder", False):
        raise NotApplicable("the model is not one that labels its own tokens")
    if (
        not tokens.rows
        or any(row.labels is None for row in tokens.rows)
        or not columns.keys() >= {"input_ids", "labels"}
    ):
        raise NotApplicable("the samples have no label for each token")
    pairs = zip(columns["input_ids"], columns["labels"], strict=True)
    lengths = [(ids.numel(), labels.numel()) for ids, labels in pairs]
    odd = [at for at, (ids, labels) in enumerate(lengths) if ids != labels]
    # A collator may align them itself, or join a prompt and its answer.
    if odd and not all(map(_is_the_text, tokens.rows)) and all(map(_is_only_padded, tokens.rows, columns["labels"])):
        summary = f"{len(odd)} of {len(lengths)} samples have another number of labels than of tokens"
        found = ["{} tokens and {} labels at {}".format(*lengths[odd[0]], lab.pool().describe(odd[:1]))]
        hint = f"Align them by word_ids(), and give special tokens {IGNORED}."
        raise Violation(summary, found=found, at=lab.dataset_key(lab.training_set, "kind"), hint=hint)
    return f"the lengths of {len(lengths)} samples"


@check("pipeline", needs=["batches"], real_data=True)
def same_tokenizer(lab: Lab) -> str:
    """The tokenizer gives its ids the meanings that they have for the pretrained model.

    Typical cause: the name of the model was changed, and that of the tokenizer was not.
    Cannot see: a tokenizer that neither the collator nor the dataset holds, and a model whose own is not on disk.
    """
    tokens = tokens_of(lab)
    name, tokenizer = getattr(tokens.model, "name_or_path", ""), tokens.tokenizer
    if not (name and tokens.rows) or not hasattr(tokenizer, "convert_ids_to_tokens"):
        raise NotApplicable("there is no pretrained model with a tokenizer")
    if tokenizer.name_or_path == name:
        return f"both are those of {name}"
    used = torch.cat([row.ids for row in tokens.rows]).unique().tolist()
    with probing(f"the tokenizer of {name}"):
        own = type(tokenizer).from_pretrained(name, local_files_only=True)
        pairs = zip(used, tokenizer.convert_ids_to_tokens(used), own.convert_ids_to_tokens(used), strict=True)
    # Without its files, a tokenizer is built with special tokens alone.
    if len(own) <= len(own.all_special_ids):
        raise NotApplicable(f"{name} comes with no tokenizer")
    if 2 * len(odd := [each for each in pairs if each[1] != each[2]]) > len(used):
        summary = f"{len(odd)} of {len(used)} token ids mean something else to the model, which is {name}"
        found = ["{} is {!r}, and for the model {!r}".format(*each) for each in odd[:3]]
        raise Violation(summary, found=found, at=MODEL_KEY, hint="Load both by the same name.")
    return f"{len(used)} ids mean the same to {name}"
