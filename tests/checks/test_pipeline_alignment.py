import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import default_collate

from tests.checks.data_parts import (
    MEAN,
    STD,
    accepted,
    cloud,
    clouds,
    collated,
    config,
    held_back,
    learner,
    noise,
    only_failure,
    pad,
    picture,
    row,
    steps,
    table,
    tokens,
)
from tests.checks.harness import passes


def series(index):
    return noise(index, 1 + index % 5, 2), index % 7


def labels(samples):
    return torch.tensor([label for _, label in samples])


def inputs(samples):
    return [x for x, _ in samples]


def lengths(samples):
    return torch.tensor([len(x) for x, _ in samples])


def longest_first(samples):
    return sorted(samples, key=lambda sample: -len(sample[0]))


@pytest.mark.parametrize(
    ("read", "collate", "evidence"),
    [
        (row, lambda s: default_collate(s[:-1] or s), "sample 7 of a batch of 8 is left out"),
        (row, lambda s: default_collate([s[0]] * len(s)), "is left out"),
        (picture, lambda s: torch.stack(s, 1).reshape(-1, 3, 8, 8), "is not what it is when collated alone"),
        (picture, lambda s: torch.stack(s) / torch.stack(s).std(), "is not what it is when collated alone"),
        (series, lambda s: (pad(inputs(s)).transpose(0, 1).reshape(len(s), -1, 2), labels(s)), "is not what it is"),
        (series, lambda s: (pad(inputs(longest_first(s))), labels(s)), "in different orders"),
        (series, lambda s: (pad(inputs(s)), labels(s).sort().values), "in different orders"),
    ],
)
def test_samples_that_do_not_arrive_whole(read, collate, evidence):
    assert evidence in only_failure("pipeline::intact[train]", collated(read, collate))


def centred(samples):
    width = int(lengths(samples).max())
    return torch.stack([F.pad(x, (0, 0, (width - len(x)) // 2, (width - len(x) + 1) // 2)) for x in inputs(samples)])


def sorted_with_a_way_back(samples):
    order = lengths(samples).argsort(descending=True, stable=True)
    return pad(inputs(samples))[order], labels(samples), order.argsort()


LAYOUTS = {
    "sorted together": lambda s: (pad(inputs(longest_first(s))), labels(longest_first(s))),
    "sorted with a way back": sorted_with_a_way_back,
    "left padding": lambda s: (pad(inputs(s), side="left"), labels(s), lengths(s).max() - lengths(s) + lengths(s) // 2),
    "centred": centred,
    "time first": lambda s: (pad(inputs(s)).transpose(0, 1), labels(s)),
    "packed": lambda s: (pack_sequence(inputs(s), enforce_sorted=False), labels(s)),
    "with ends": lambda s: (torch.cat(inputs(s)), lengths(s).cumsum(0), labels(s)),
    "with owners": lambda s: (torch.cat(inputs(s)), torch.repeat_interleave(lengths(s)), labels(s)),
    "boxes with their picture's number": lambda s: torch.cat(
        [F.pad(x, (1, 0), value=i) for i, x in enumerate(inputs(s))]
    ),
    "two views": lambda s: (torch.cat([pad(inputs(s)), -pad(inputs(s))]), labels(s).repeat(2)),
    "shuffled": lambda s: (lambda mixed: (pad(inputs(mixed)), labels(mixed)))([s[i] for i in torch.randperm(len(s))]),
}


@pytest.mark.parametrize("collate", LAYOUTS.values(), ids=LAYOUTS)
def test_layouts_that_are_fine(collate):
    assert not accepted(collated(series, collate))


def test_cutting_to_the_shortest_warns():
    assert "cuts samples" in accepted(collated(tokens, lambda s: torch.stack([x[: min(map(len, s))] for x in s])))


def graph(index):
    count = 4 + index % 3
    return {
        "x": noise(index, count, 3),
        "edges": torch.stack([torch.arange(count - 1), torch.arange(1, count)]),
        "root": index % 4,
    }


class Messages(torch.nn.Linear):
    def __init__(self):
        super().__init__(3, 1)

    def forward(self, x, edges, root):
        return super().forward(x.index_add(0, edges[1], x[edges[0]])[root])


def graphs(edges_by, root_by):
    def collate(samples):
        starts = {
            "nodes": torch.tensor([0] + [len(s["x"]) for s in samples]).cumsum(0),
            "edges": torch.tensor([0] + [s["edges"].shape[1] for s in samples]).cumsum(0),
            "nothing": torch.zeros(len(samples), dtype=torch.long),
        }
        return {
            "x": torch.cat([s["x"] for s in samples]),
            "edges": torch.cat([s["edges"] + starts[edges_by][i] for i, s in enumerate(samples)], 1),
            "root": torch.stack([s["root"] + starts[root_by][i] for i, s in enumerate(samples)]),
        }

    return collated(graph, collate, model={"kind": Messages})


@pytest.mark.parametrize(
    ("edges_by", "root_by", "name"),
    [("nothing", "nodes", "edges"), ("edges", "nodes", "edges"), ("nodes", "nothing", "root")],
)
def test_indices_with_a_wrong_offset(edges_by, root_by, name):
    text = only_failure("pipeline::indices[train]", graphs(edges_by, root_by))
    assert f"{name!r} points into other samples" in text
    assert "sample 1 has rows 4 to 9 of 'x'" in text


def test_indices_with_the_right_offset():
    assert not accepted(graphs("nodes", "nodes"))


@pytest.mark.parametrize("options", [{}, {"mean": MEAN, "std": STD}], ids=["as they are", "normalised"])
def test_two_point_samplers(options):
    apart, together = (
        config(clouds(pipeline=steps(samplers=samplers, **options)), **learner(3, 2))
        | {"trainer": {"loss": {"kind": F.mse_loss}, "target_properties": ["y"]}}
        for samplers in ([["x"], ["y"]], [["x", "y"]])
    )
    assert "target 'y' do not belong" in only_failure("pipeline::rows_aligned[train]", apart)
    assert not accepted(together)


def some_rows(value):
    return value[torch.randperm(32)[:16]]


def test_points_sampled_apart_with_channels_first():
    def collate(samples):
        return tuple(torch.stack([some_rows(s[name]).T for s in samples]) for name in "xy")

    assert "keeps rows" in only_failure("pipeline::rows_aligned[train]", collated(cloud, collate))


def test_a_loss_that_compares_sets():
    def collate(samples):
        return {name: torch.stack([some_rows(s[name]) for s in samples]) for name in "xy"}

    def chamfer(output, target):
        return torch.cdist(output, target).amin(1).mean()

    assert not accepted(collated(cloud, collate, **learner(3, 2, chamfer)))


def test_targets_with_query_points_of_their_own():
    def collate(samples):
        rows = torch.randperm(32)[:16]
        return default_collate([(some_rows(s["x"]), s["x"][rows] / 2, s["y"][rows]) for s in samples])

    assert not accepted(collated(cloud, collate))


END = 1


def sentence(index):
    return torch.cat([tokens(index), torch.tensor([END])])


def rarely_ends(index):
    return sentence(index) if index == 11 else tokens(index)


def ones(samples, side="right"):
    return pad([torch.ones_like(sample) for sample in samples], side=side)


@pytest.mark.parametrize(
    ("read", "collate", "evidence"),
    [
        (sentence, lambda s: (pad(s, END), pad(s, END) != END), "'1' treats position 3 of a sample as padding"),
        (rarely_ends, lambda s: (pad(s, END), pad(s, END) != END), "at index 11"),
        (sentence, lambda s: (pad(s, END, "left"), pad(s, END, "left") != END), "treats position 3"),
        (sentence, lambda s: (pad(s, END), pad(s, END).masked_fill(pad(s, END) == END, -100)), "treats position 3"),
        (tokens, lambda s: (pad(s), pad([torch.arange(len(x)) < len(x) - 1 for x in s])), "treats position 2"),
        (tokens, lambda s: (pad(s, side="left"), ones(s)), "'0' is padded at one end, and '1' marks the other"),
    ],
)
def test_a_mask_that_is_not_the_padding(read, collate, evidence):
    assert evidence in only_failure("pipeline::masks[train]", collated(read, collate))


@pytest.mark.parametrize(
    "collate",
    [
        lambda s: (pad(s, END), ones(s), pad(s, -100)),
        lambda s: (pad(s, END, "left"), ones(s, "left"), 0 * pad(s)),
        lambda s: (pad(s), pad(s) != 0),
        lambda s: (pad(s, END), pad(s, END) * 2),
        lambda s: (pad(s, END)[:, :-1], pad(s, -100)[:, 1:], ones(s)[:, :-1]),
    ],
)
def test_masks_that_are_right(collate):
    assert not accepted(collated(sentence, collate))


@pytest.mark.slow
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("name", ["WithPadding", "ForSeq2Seq", "ForLanguageModeling", "WithFlattening"])
def test_the_collators_of_transformers(name, side):
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(31)}, unk_token="1"))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="0", mask_token="30", padding_side=side
    )
    collator = getattr(transformers, f"DataCollator{name}")(*[tokenizer] * (name != "WithFlattening"))

    def read(index):
        return {"input_ids": tokens(index).tolist()} | ({"labels": tokens(index + 1).tolist()} if "Seq" in name else {})

    section = {"pipeline": {"kind": lambda samples: collator(samples)}}
    accepted(config(table(read, **section), held_back(read, **section)))


def test_negatives_from_the_batch():
    def collate(samples):
        queries, documents = map(torch.stack, zip(*samples, strict=True))
        return {"query": queries, "document": documents, "negative": documents.roll(1, 0)}

    assert not accepted(collated(lambda i: (noise(i, 6), noise(i + 500, 6)), collate))


def test_labelled_samples_that_are_cut_to_the_shortest():
    def collate(samples):
        rows, labels = zip(*samples, strict=True)
        return torch.stack([row[: min(map(len, rows))] for row in rows]), torch.tensor(labels)

    train, val = (
        split(lambda i: (noise(i, 3 + i % 9), i % 2), pipeline={"kind": collate}) for split in (table, held_back)
    )
    assert "keeps 3 of the 11" in only_failure("pipeline::intact[val]", config(train, val))
    assert "cuts samples" in accepted(config(train))


class Ranking(torch.nn.Linear):
    def forward(self, query, document, negative):
        return super().forward(query * (document - negative))


def test_a_model_is_not_blamed_for_negatives_from_the_batch():
    def collate(samples):
        queries, documents, targets = map(torch.stack, zip(*samples, strict=True))
        return queries, documents, documents.roll(1, 0), targets

    parts = learner(6, 1)
    parts["model"]["kind"] = Ranking
    passes(
        "model::independence", collated(lambda i: (noise(i, 6), noise(i + 500, 6), noise(i + 900, 1)), collate, **parts)
    )
