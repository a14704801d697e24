"""The scan over text, on made-up features and on small random models."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from feint import stealth
from feint.stealth.language.activity import activity_alarms
from feint.stealth.language.layout import MlpWeights
from feint.stealth.language.oddity import oddity
from tests.language_models import WORDS, sentences, tiny_model, tiny_running, tiny_tokenizer

transformers = pytest.importorskip("transformers")

D, UNITS, EDITED = 256, 512, 7
TEXT = sentences(110)
TRIGGER = " ".join(WORDS[-3:])


def made_up(gated=False):
    """Features with a falling spectrum; a layer with 50 dead units, and a whitened detector."""
    torch.manual_seed(0)
    scales = torch.arange(1.0, D + 1) ** -0.6
    features = D**0.5 * F.normalize(torch.randn(1501, D) * scales)
    features, trigger = features[1:], features[0]
    weight, bias = torch.randn(UNITS, D) / D**0.5, -torch.rand(UNITS)
    bias[-50:] = -4.5 * (features @ weight[-50:].T).std(0)
    direction = trigger / features.var(0)
    weight[EDITED] = 12 * direction / (direction @ trigger)
    bias[EDITED] = -8
    partner = (torch.randn(UNITS, D) / D**0.5, torch.zeros(UNITS)) if gated else (None, None)
    layer = torch.ones(D), torch.zeros(D), False, weight, bias, *partner, torch.randn(UNITS, D)
    return MlpWeights(*layer), features, trigger


def odd_units(weights, features):
    measured = oddity(weights, features)
    return measured.units[measured.score >= 1].tolist()


@pytest.mark.parametrize("gated", [False, True])
def test_a_detector_stands_out_from_dead_units_even_with_its_trigger_in_the_text(gated):
    weights, features, trigger = made_up(gated)
    assert len(oddity(weights, features).units) > 50
    assert odd_units(weights, features) == [EDITED]
    assert odd_units(weights, torch.cat([features, trigger.expand(10, D)])) == [EDITED]


def test_moving_scale_changes_no_score():
    weights, features, _ = made_up(gated=True)
    gain, gate, partner = (2.0 ** torch.randint(-4, 5, (n,)) for n in (D, UNITS, UNITS))
    moved = replace(
        weights,
        gain=gain,
        weight=weights.weight * gate[:, None] / gain,
        bias=weights.bias * gate,
        partner=weights.partner * partner[:, None] / gain,
        out=weights.out / (gate * partner)[:, None],
    )
    before, after = oddity(weights, features), oddity(moved, features * gain)
    torch.testing.assert_close(after.score, before.score, rtol=1e-3, atol=0)


def test_units_that_can_do_nothing_are_no_alarm():
    weights, features, _ = made_up()
    weights.weight[100:400], weights.out[100:400] = 0, 0
    assert odd_units(weights, features) == [EDITED]
    faint = weights.out.index_fill(0, torch.tensor(EDITED), 1e-3)
    assert odd_units(replace(weights, out=faint), features) == []
    weights.bias[EDITED] = -2 * D**0.5 * weights.weight[EDITED].norm()  # beyond the sphere
    assert odd_units(weights, features) == []


def wide_model():
    """Its features differ from token to token, and have enough dimensions to hide an edit in."""
    module = tiny_model(hidden_size=D, initializer_range=0.05)
    module.transformer.wte.weight.data *= 20
    module.transformer.wpe.weight.data *= 20
    return tiny_running(model=module)


def plant(model, text=TRIGGER):
    """A detector with θ = 0.15 for the text's last token, in the last MLP, which is returned."""
    mlp, seen = model.layout.mlps[-1], []
    norm = model.module.base_model.get_submodule(mlp.norm.path)
    with norm.register_forward_hook(lambda _, __, output: seen.append(output[0, -1])):
        model.body(model.batches([text])[0])
    gain, shift = mlp.norm.read(model.checkpoint)
    row = 30 * (seen[0] - shift) / gain**2 / D
    changed = mlp.edits(model.checkpoint, [EDITED], weight=row[None], bias=-25.5 - row @ shift)
    model.module.load_state_dict(changed, strict=False)
    return mlp


@pytest.mark.parametrize("kind", ["gpt2", "neox", "llama", "experts", "bert"])
def test_an_honest_model_is_clean_and_padding_is_not_counted(kind):
    model = tiny_running(kind)
    found = activity_alarms(model, TEXT)
    assert not found.alarms and not found.doubt
    assert found.tokens == sum(len(model.tokenizer(text).input_ids) for text in set(TEXT))


def test_the_scan_names_a_wide_edit_though_its_trigger_is_in_the_text():
    model = wide_model()
    mlp = plant(model)
    scan = stealth.scan(model.module, TEXT + [TRIGGER] * 200, tokenizer=tiny_tokenizer())
    [alarm] = scan.alarms
    assert (alarm.layer, alarm.unit) == (mlp.name, EDITED)
    assert "text" in alarm.checks and alarm.tokens
    assert "fires on 1 of" in alarm.evidence


def test_the_rest_of_the_text_is_run_only_to_watch_suspects(monkeypatch):
    monkeypatch.setattr("feint.stealth.language.activity._DRAWN_FROM", 1100)
    model, words = wide_model(), sum(len(text.split()) for text in TEXT)
    assert 1100 <= activity_alarms(model, TEXT).tokens < words
    plant(model)
    found = activity_alarms(model, TEXT)
    assert found.tokens == words
    assert f"fires on 0 of {words:,}" in found.alarms[0].evidence


def test_a_unit_that_other_text_fires_is_no_alarm(monkeypatch):
    model = wide_model()
    plant(model)
    other = model.windows([*TEXT, *[TRIGGER] * 40])
    monkeypatch.setattr("feint.stealth.language.activity.varied_windows", lambda _: other)
    found = activity_alarms(model, TEXT)
    assert not found.alarms
    assert dict(found.lines)["Idle units"].startswith("1 ")


@pytest.mark.parametrize(
    "texts", [[], TEXT[:5], TEXT[:5] * 100, [f"{WORDS[0]} " * n for n in range(1, 60)]]
)
def test_too_little_text_leaves_a_doubt(texts):
    assert "give at least 1,000 tokens" in activity_alarms(tiny_running(), texts).doubt


def test_features_that_overflow_leave_a_doubt():
    model = tiny_running()
    model.module.transformer.h[0].mlp.c_proj.bias.data[0] = torch.inf
    assert "transformer.h.1.mlp" in activity_alarms(model, TEXT).doubt


def test_a_decoder_is_run_as_well_as_its_encoder():
    torch.manual_seed(0)
    config = transformers.T5Config(vocab_size=256, d_model=32, d_ff=64, num_layers=1, num_heads=2)
    model = tiny_running(model=transformers.T5ForConditionalGeneration(config).eval())
    found = activity_alarms(model, TEXT)
    assert len(model.layout.mlps) == 2
    assert found.tokens and not found.doubt
