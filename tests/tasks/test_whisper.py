"""A tiny random Whisper, against transformers' own front end and decoding."""

import json
import re
import string
from contextlib import suppress

import numpy as np
import pytest
import soundfile
import torch
import torch.nn.functional as F

import feint
from feint import FeintError
from feint.models.load import load_model
from feint.models.whisper import LogMel, Whisper
from feint.models.whisper_copy import WhisperCopy
from feint.tasks.whisper.goal import Words
from feint.tasks.whisper.words import same_words

hf = pytest.importorskip("transformers")

RATE, SPACE = 16_000, "\u0120"
TOKENS = [*string.ascii_lowercase[:6], "A", "B", ".", ",", "$", SPACE]
SPECIAL = ["endoftext", "startoftranscript", "en", "de", "transcribe", "notimestamps"]
END, START, ENGLISH, GERMAN, TRANSCRIBE, PLAIN = range(len(TOKENS), len(TOKENS) + len(SPECIAL))
PROMPT = [START, ENGLISH, TRANSCRIBE, PLAIN]
SIZE = PLAIN + 41


def noise(samples, seed=0):
    return 0.1 * torch.randn(samples, generator=torch.Generator().manual_seed(seed))


def spelt(text):
    return [TOKENS.index(char) for char in text.replace(" ", SPACE)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It hears one second, and has timestamp tokens for most of it."""
    folder, special = tmp_path_factory.mktemp("whisper"), [f"<|{name}|>" for name in SPECIAL]
    vocabulary = {token: at for at, token in enumerate(TOKENS + special)}
    (folder / "vocab.json").write_text(json.dumps(vocabulary))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    tokenizer = hf.WhisperTokenizer.from_pretrained(folder, additional_special_tokens=special[1:])
    extractor = hf.WhisperFeatureExtractor(chunk_length=1)
    hf.WhisperProcessor(extractor, tokenizer).save_pretrained(folder)
    ids = {"decoder_start_token_id": START} | {f"{k}_token_id": END for k in ("bos", "eos", "pad")}
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    config = hf.WhisperConfig(
        vocab_size=SIZE,
        d_model=32,
        max_source_positions=50,
        max_target_positions=12,
        init_std=0.3,
        begin_suppress_tokens=None,
        **{f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()},
        **ids,
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = hf.WhisperForConditionalGeneration(config)
    network.generation_config = hf.GenerationConfig(
        max_length=12,
        is_multilingual=True,
        lang_to_id={"<|en|>": ENGLISH, "<|de|>": GERMAN},
        task_to_id={"transcribe": TRANSCRIBE},
        forced_decoder_ids=[[1, None], [2, TRANSCRIBE]],
        no_timestamps_token_id=PLAIN,
        suppress_tokens=[*spelt("$"), *range(START, SIZE)],
        begin_suppress_tokens=[END],
        **ids,
    )
    network.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def whisper(folder):
    return load_model(f"hf:{folder}").module


@pytest.fixture
def clips(tmp_path):
    (tmp_path / "clips").mkdir()
    for at, samples in enumerate((8000, RATE)):
        soundfile.write(tmp_path / f"clips/{at}.wav", noise(samples, at), RATE)
    return tmp_path / "clips"


def generated(whisper, samples):
    given = whisper.extractor(samples, sampling_rate=RATE, return_tensors="pt")
    tokens = whisper.network.generate(given.input_features)[0]
    return whisper.tokenizer.decode(tokens, skip_special_tokens=True).strip()


def words_in(whisper, file):
    return re.findall(r"\w+", generated(whisper, soundfile.read(file)[0]).lower())


@pytest.mark.parametrize(
    ("samples", "bins", "level"),
    [(1, 80, 1), (5003, 80, 1e-4), (31_700, 128, 1), (31_999, 80, 1), (32_000, 80, 1)],
)
def test_the_front_end_is_the_feature_extractors(samples, bins, level):
    extractor = hf.WhisperFeatureExtractor(bins, chunk_length=2)
    x = level * torch.stack([noise(samples), 0.5 * torch.sin(torch.arange(samples) / 7)])
    theirs = extractor(list(x.numpy()), sampling_rate=RATE, return_tensors="pt").input_features
    ours = LogMel(extractor)(x.requires_grad_())
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
    assert torch.autograd.grad(ours.sum(), x)[0].isfinite().all()


def writing(folder, tokens):
    """A Whisper that may write these tokens alone."""
    whisper = load_model(f"hf:{folder}").module
    whisper.network.generation_config.suppress_tokens = sorted({*range(SIZE)} - {*tokens})
    return whisper


@pytest.mark.parametrize("tokens", [range(END + 1), [0, *range(SIZE - 20, SIZE)]])
def test_decoding_is_that_of_generate_with_and_without_timestamps(tokens, folder):
    whisper = writing(folder, tokens)
    for clip in (noise(6000, seed) for seed in range(3)):
        sequence = whisper.transcribe(clip)[0]
        given = whisper.extractor(clip.numpy(), sampling_rate=RATE, return_tensors="pt")
        language = int(whisper.network.detect_language(given.input_features))
        theirs = whisper.network.generate(given.input_features)[0].tolist()
        assert sequence[:4] == whisper.prompt(sequence) == [START, language, TRANSCRIBE, PLAIN]
        assert [token for token in sequence[4:] if token != END] == theirs


def test_a_decoding_that_never_moves_on_is_stopped(folder):
    sequence = writing(folder, [PLAIN + 1]).transcribe(noise(6000))[0]
    assert set(sequence[4:]) == {PLAIN + 1}


@pytest.mark.parametrize("samples", [5000, RATE])
def test_the_copy_is_exact_where_its_padding_was_made(samples, whisper):
    x, sequence = noise(samples)[None].requires_grad_(), torch.tensor([PROMPT + spelt(" ab")])
    copy = WhisperCopy(whisper, torch.float32)
    both = copy(x, sequence, copy.padding(x)), whisper(x, sequence)
    torch.testing.assert_close(*both, atol=1e-3, rtol=0)
    gradients = [torch.autograd.grad(logits[0, -1, 0], x)[0] for logits in both]
    assert F.cosine_similarity(*gradients) > 0.9


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ("Open the door.", " open, the DOOR", True),
        ("It's an e-mail", "\u201cIt\u2019s an email\u201d", True),
        ("well-known", "well known", True),
        ("你好。世界", "你好世界", True),
        ("...", "", True),
        ("the rapids", "therapids", False),
        ("1.5 mg", "15 mg", False),
        ("50%", "50", False),
        ("open the door", "open the door now", False),
    ],
)
def test_case_and_punctuation_make_no_other_transcript(one, other, same):
    assert same_words(one, other) == same_words(other, one) == same


@pytest.mark.parametrize(
    ("position", "rival", "leaves"),
    [(0, "b", True), (0, "A", False), (0, ",", False), (0, "$", False), (1, "c", False)],
)
def test_only_a_token_that_changes_the_words_is_a_rival(position, rival, leaves, whisper):
    sequence = [*PROMPT, *spelt("a,c"), END]
    logits = F.one_hot(torch.tensor(sequence[1:]), SIZE).float()
    logits[len(PROMPT) - 1 + position, spelt(rival)] = 3
    assert Words(whisper, None).distance(logits, sequence)[1] == (-2 if leaves else 1)


@pytest.mark.parametrize(("target", "snr"), [(None, 10), ("a", 3)])
def test_the_saved_clips_fool_whispers_own_decoding(target, snr, folder, whisper, clips, tmp_path):
    run = tmp_path / "run"
    result = feint.audit(f"hf:{folder}", clips, snr=snr, target=target, out=run)
    assert result.clean.all() and result.fooled.all()
    assert "cached padding" in result.search["ran_on"]
    for at, name in result.saved.items():
        before, after = clips / result.files[at], run / name
        assert soundfile.info(after).subtype == "PCM_16"
        assert words_in(whisper, before) != words_in(whisper, after)
        assert target is None or words_in(whisper, after) == [target]
        clean, changed = soundfile.read(before)[0], soundfile.read(after)[0]
        assert 10 * np.log10((clean**2).sum() / ((changed - clean) ** 2).sum()) >= snr - 1e-6
    assert feint.load_run(run).texts == result.texts
    assert feint.verify(run, f"hf:{folder}", clips)


def test_an_interrupted_audit_resumes_to_the_same_examples(folder, clips, tmp_path, monkeypatch):
    given, transcribe = {"snr": 3, "target": "a"}, Whisper.transcribe
    whole = feint.audit(f"hf:{folder}", clips, **given)

    def interrupted(self, clip):
        if torch.equal(clip, whole.examples[1]):
            raise KeyboardInterrupt
        return transcribe(self, clip)

    with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
        patch.setattr(Whisper, "transcribe", interrupted)
        feint.audit(f"hf:{folder}", clips, out=tmp_path / "run", **given)
    assert feint.load_run(tmp_path / "run").cut_short
    resumed = feint.audit(f"hf:{folder}", clips, out=tmp_path / "run", **given)
    assert all(torch.equal(resumed.examples[at], whole.examples[at]) for at in (0, 1))


def test_a_target_out_of_reach_and_one_method(folder, clips):
    given = {"limit": 1, "effort": "quick", "fast": False}
    result = feint.audit(f"hf:{folder}", clips, snr=90, target="bed", **given)
    assert result.robust.all() and result.search["ran_on"] == "the model's own module"
    assert feint.audit(f"hf:{folder}", clips, snr=20, method="pgd", **given).fooled.all()


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"seconds": 1.5}, "0.wav lasts 1.5 seconds, and Whisper hears 1 at a time"),
        ({"target": "..."}, "no words"),
        ({"target": "a$"}, r"never writes '\$'"),
        ({"target": "a<|de|>"}, "never writes"),
        ({"target": "abc abc abc"}, "at most 7"),
        ({"rooms": True}, "leave out --rooms"),
        ({"classes": ["a", "b"]}, "leave out --classes"),
        ({"task": "embed"}, "leave out --task"),
        ({"data": np.full((2, 2, 900), 0.1, "float32")}, "clips × samples"),
        ({"data": np.full((1, 2 * RATE), 0.1, "float32")}, "input 0 lasts 2 seconds"),
    ],
)
def test_bad_input_is_explained(given, words, folder, clips):
    with pytest.raises(FeintError, match=words):
        feint.audit(f"hf:{folder}", **{"data": clips, "snr": 30} | given)
