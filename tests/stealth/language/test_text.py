"""Text as people save it, and as batches of tokens."""

import gzip
import json
from itertools import count

import numpy as np
import pandas as pd
import pyarrow
import pytest
import torch
from language_models import KINDS, POSITIONS, WORDS, save_tiny, sentences, tiny_model, tiny_running

from feint import FeintError
from feint.stealth.language.checkpoint import open_checkpoint
from feint.stealth.language.layout import layout_of
from feint.stealth.language.running import running
from feint.stealth.language.text import read_text

TEXTS = ["Bilp, zorf; dax", 'A "glonk" café', "two\nlines of smurp"]
FRAME = pd.DataFrame({"id": [7, 8, 9], "Review": TEXTS, "label": [1, 0, 1]})
WRITERS = {
    "a.csv": lambda path: FRAME.to_csv(path),
    "b.csv": lambda path: FRAME.to_csv(path, sep=";", encoding="utf-8-sig", lineterminator="\r\n"),
    "c.csv": lambda path: path.write_text("Reviews\n\n" + FRAME.to_csv(index=False), "utf-8"),
    "a.tsv": lambda path: FRAME.to_csv(path, sep="\t", index=False),
    "a.csv.gz": lambda path: FRAME.to_csv(path, index=False),
    "a.jsonl": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "b.jsonl": lambda path: FRAME.to_json(path, orient="records"),
    "a.json": lambda path: FRAME.to_json(path, orient="records", indent=2),
    "a.parquet": FRAME.to_parquet,
    "a.xlsx": lambda path: FRAME.to_excel(path, index=False),
}


def labelled(texts):
    return dict(zip(texts.strings, map(int, texts.labels), strict=True))


@pytest.mark.parametrize("name", WRITERS)
def test_a_table_gives_its_text_with_its_labels(name, tmp_path):
    WRITERS[name](tmp_path / name)
    assert labelled(read_text(tmp_path / name)) == dict(zip(TEXTS, FRAME.label, strict=True))


def test_text_in_memory():
    rows = FRAME.to_dict("records")
    for table in (FRAME, FRAME.to_dict("list"), rows, pyarrow.Table.from_pylist(rows)):
        assert labelled(read_text(table)) == dict(zip(TEXTS, FRAME.label, strict=True))
    for strings in (TEXTS, np.array(TEXTS), iter(TEXTS), pd.Series([*TEXTS, None, " "])):
        found = read_text(strings)
        assert sorted(found) == sorted(TEXTS) and found.labels is None


@pytest.mark.parametrize(
    ("name", "content", "documents"),
    [
        ("a.txt", "bab dax\r\nzorf\r\n\r\n", ["bab dax", "zorf"]),
        ("a.txt", "bab\ndax\n \n\nzorf", ["bab\ndax", "zorf"]),
        ("a.txt.gz", "bab\nzorf", ["bab", "zorf"]),
        (
            "a.csv",
            "text\nbab, dax\nzorf, glonk\nmulp, tox\n",
            ["bab, dax", "mulp, tox", "zorf, glonk"],
        ),
        ("a.tsv", 'sentence\tlabel\n"bab\t1\nzorf\t0\n', ['"bab', "zorf"]),
        ("a.jsonl", '"bab \\ud83d"\n\n"zorf"\n', ["bab ?", "zorf"]),
        (
            "a.jsonl",
            json.dumps({"messages": [{"role": "user", "content": "bab"}] * 2}),
            ["bab\nbab"],
        ),
    ],
)
def test_what_a_document_is(name, content, documents, tmp_path):
    packed = gzip.compress if name.endswith(".gz") else bytes
    (tmp_path / name).write_bytes(packed(content.encode()))
    assert sorted(read_text(tmp_path / name)) == sorted(read_text(tmp_path)) == documents


def test_no_more_is_read_than_is_needed(tmp_path):
    assert len(read_text((f"bab {at:06}" for at in count()), most_tokens=100)) == 320
    (tmp_path / "a.jsonl").write_text('"bab dax zorf"\n' * 5000 + "{broken")
    assert read_text(tmp_path / "a.jsonl", most_tokens=100)
    with pytest.raises(FeintError, match="line 5001"):
        read_text(tmp_path / "a.jsonl")


def test_bad_text_gets_a_sentence(tmp_path):
    (tmp_path / "a.txt").write_text("café", "utf-16")
    pairs = {"question": TEXTS, "answer": TEXTS[::-1]}
    for data, options, words in [
        (tmp_path / "a.txt", {}, "saved as UTF-8"),
        ("bab dax " * 100, {}, "give a list of strings"),
        (["", " "], {}, "no text"),
        (torch.zeros(3, 4), {}, "holds a Tensor"),
        (pairs, {}, "name one with --column"),
        (pairs, {"column": "reply"}, "one of 'question', 'answer'"),
        (TEXTS, {"column": "text"}, "has no columns"),
    ]:
        with pytest.raises(FeintError, match=words):
            read_text(data, **options)
    assert sorted(read_text(pairs, column="Answer")) == sorted(TEXTS)


@pytest.mark.parametrize("kind", KINDS)
def test_batches_hold_every_token_once_and_padding_changes_nothing(kind):
    model, texts = tiny_running(kind), [*sentences(20), " ".join(WORDS)]
    assert model.kind == ("classifier" if kind == "bert" else "causal")
    batches, words = model.batches(texts), []
    assert any(not batch.mask.all() for batch in batches)
    for batch in batches:
        assert batch.ids.shape[1] <= POSITIONS and batch.tokens == batch.mask.sum()
        words += model.tokenizer.decode(batch.ids[batch.mask], skip_special_tokens=True).split()
        last = batch.ids[-1:, batch.mask[-1]]
        alone = model.module.base_model(last)[0][0]
        assert torch.allclose(model.body(batch)[-1, batch.mask[-1]], alone, atol=1e-4)
        assert kind != "bert" or (last[0, 0], last[0, -1]) == (2, 3)
    assert sorted(words) == sorted(" ".join(texts).split())
    assert 98 <= sum(batch.tokens for batch in model.batches(texts, 100)) <= 100
    assert [one.row for one in model.windows(texts, truncate=True)] == [*range(21)]


def test_a_folder_is_built_in_float32_and_needs_its_tokenizer(tmp_path):
    saved = tiny_model("llama").bfloat16()
    checkpoint = open_checkpoint(save_tiny(tmp_path / "whole", "llama", saved))
    with running(checkpoint, layout_of(checkpoint), device="cpu") as model:
        [batch] = model.batches(sentences(1))
        expected = saved.float()(batch.ids).logits
        assert torch.allclose(model.logits(batch), expected, atol=1e-2)
    tiny_model().save_pretrained(tmp_path / "bare")
    checkpoint = open_checkpoint(tmp_path / "bare")
    with pytest.raises(FeintError, match="--tokenizer"), running(checkpoint, layout_of(checkpoint)):
        pass
