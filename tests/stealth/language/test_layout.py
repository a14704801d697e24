"""Checkpoints are read as transformers reads them, and what cannot be read is said."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from feint import FeintError
from feint.stealth.language.architectures import ARCHITECTURES
from feint.stealth.language.checkpoint import open_checkpoint
from feint.stealth.language.layout import base_of, layout_of
from tests.language_models import tiny_model

transformers = pytest.importorskip("transformers")

SMALL = {"vocab_size": 40, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SMALL |= {"pad_token_id": 1, "bos_token_id": 2, "eos_token_id": 3}
SIZES = {
    "intermediate_size": 24, "num_key_value_heads": 2, "head_dim": 8, "rotary_dim": 4,
    "moe_intermediate_size": 12, "shared_expert_intermediate_size": 20, "num_experts": 2,
    "num_local_experts": 2, "num_experts_per_tok": 2, "ffn_dim": 24, "hidden_dim": 24, "d_ff": 24,
    "word_embed_proj_dim": 16, "decoder_layers": 1, "num_decoder_layers": 1, "d_kv": 8,
    "encoder_ffn_dim": 24, "decoder_ffn_dim": 20, "decoder_attention_heads": 2,
    "attention_types": [[["global"], 1]], "max_position_embeddings": 32, "num_layers": 1,
}  # fmt: skip
ENCODERS = ("bert", "roberta", "xlm-roberta", "camembert", "electra", "mpnet", "distilbert")
CASES = [(kind, {}) for kind in (*ARCHITECTURES, "t5")] + [
    ("t5", {"feed_forward_proj": "gated-gelu"}),
    ("opt", {"do_layer_norm_before": False}),
    ("llama", {"mlp_bias": True}),
    ("qwen3_moe", {"mlp_only_layers": [0]}),
]


def built(kind, settings):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {kind}")
    default = transformers.AutoConfig.for_model(kind)
    sizes = {key: value for key, value in SIZES.items() if hasattr(default, key)}
    config = transformers.AutoConfig.for_model(kind, **SMALL, **sizes, **settings)
    head = "SequenceClassification" if kind in ENCODERS else "CausalLM"
    head = "Seq2SeqLM" if kind in ("t5", "bart") else head
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModelFor{head}").from_config(config).eval()
    for parameter in model.requires_grad_(False).parameters():
        parameter += 0.2 * torch.randn_like(parameter)
    return model


def activations(mlp, weights, residual):
    """What `MlpWeights` says that the units compute."""
    z = residual - residual.mean(-1, keepdim=True) if weights.centred else residual
    x = weights.gain * z / z.square().mean(-1, keepdim=True).sqrt() + weights.shift
    gate = transformers.activations.ACT2FN[mlp.activation](x @ weights.weight.T + weights.bias)
    return gate * (x @ weights.partner.T + weights.partner_bias) if mlp.gated else gate


@pytest.mark.parametrize(("kind", "settings"), CASES)
def test_the_weights_read_compute_what_transformers_computes(kind, settings, tmp_path):
    model = built(kind, settings)
    model.save_pretrained(tmp_path)
    seen = {}
    for module in model.modules():
        module.register_forward_hook(lambda module, x, y: seen.update({module: (x, y)}))
    ids = torch.arange(4, 10)[None]
    model(ids, **({"decoder_input_ids": ids} if kind in ("t5", "bart") else {}))
    for checkpoint in map(open_checkpoint, (tmp_path, model)):
        layout = layout_of(checkpoint)
        assert (layout.unread, layout.extra) == (None, [])
        assert layout.mlps
        for mlp in layout.mlps:
            weights = mlp.read(checkpoint)
            residual = seen[base_of(model).get_submodule(mlp.norm.path)][0][0].reshape(6, 16)
            output = activations(mlp, weights, residual) @ weights.out
            reader, writer = mlp.modules(model)
            if reader is writer:
                chosen = torch.full((6, 1), mlp.expert)
                truth = reader(seen[reader][0][0], chosen, torch.ones(6, 1))
            elif mlp.expert is not None:
                continue  # such a module sees its tokens in the router's order
            else:
                bias = getattr(writer, "bias", None)
                truth = seen[writer][1].reshape(6, 16) - (0 if bias is None else bias)
            torch.testing.assert_close(output, truth, atol=0.01, rtol=0.01)


@pytest.mark.parametrize("kind", ["gpt2", "phi3", "mixtral"])
def test_edits_are_read_back_and_touch_nothing_else(kind):
    model = built(kind, {})
    checkpoint = open_checkpoint(model)
    mlp = layout_of(checkpoint).mlps[-1]
    before = mlp.read(checkpoint)
    changed = mlp.edits(checkpoint, [3], weight=torch.arange(16.0), out=0.0)
    assert torch.equal(mlp.read(checkpoint).out, before.out)
    model.load_state_dict(changed, strict=False)
    after = mlp.read(open_checkpoint(model))
    before.weight[3], before.out[3] = torch.arange(16.0), 0
    for part in ("weight", "out", "partner"):
        torch.testing.assert_close(getattr(after, part), getattr(before, part))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_shards_hold_the_tensors_that_were_saved(dtype, tmp_path, monkeypatch):
    monkeypatch.setattr("feint.stealth.language.checkpoint.CHUNK", 200)
    model = tiny_model("llama").to(dtype)
    model.save_pretrained(tmp_path, max_shard_size="30KB")
    checkpoint = open_checkpoint(f"hf:{tmp_path}")
    assert len(checkpoint.files) > 1
    for name, tensor in model.state_dict().items():
        assert torch.equal(checkpoint.tensor(name), tensor)
        assert torch.equal(checkpoint.tensor(name, slice(3, 9)), tensor[3:9])
        chunks = [chunk.clone() for chunk in checkpoint.chunks(name)]
        assert torch.equal(torch.cat(chunks).view_as(tensor), tensor)


@pytest.fixture
def folder(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    return tmp_path


def configure(folder, **settings):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def store(folder, changes):
    tensors = load_file(folder / "model.safetensors") | changes
    save_file({k: v.clone() for k, v in tensors.items() if v is not None}, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")


def index(folder, *shards):
    (folder / "model.safetensors").rename(folder / "a.safetensors")
    (folder / "b.safetensors").write_bytes((folder / "a.safetensors").read_bytes())
    names = {"weight_map": dict(enumerate(shards))}
    (folder / "model.safetensors.index.json").write_text(json.dumps(names))


def truncate(path):
    path.write_bytes(path.read_bytes()[:-4])


GATE = "model.layers.0.mlp.gate_proj.weight"
UNREADABLE = {
    "model_type": lambda f: configure(f, model_type="zorblax"),
    "auto_map": lambda f: configure(f, auto_map={"AutoModel": "own.Model"}),
    "quantised": lambda f: configure(f, quantization_config={"bits": 4}),
    "no size": lambda f: configure(f, num_hidden_layers="two"),
    "lacks layers.2": lambda f: configure(f, num_hidden_layers=3),
    "not 64": lambda f: configure(f, hidden_size=64),
    "other.safetensors is missing": lambda f: configure(
        f, transformers_weights="other.safetensors"
    ),
    "pickle": lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"),
    "adapter": lambda f: (f / "adapter_config.json").write_text("{}"),
    "cut short": lambda f: truncate(f / "model.safetensors"),
    "c.safetensors is missing": lambda f: index(f, "a.safetensors", "c.safetensors"),
    "two of its files": lambda f: index(f, "a.safetensors", "b.safetensors"),
    "not a safetensors": lambda f: index(f, "a.safetensors", "b.bin"),
    "outside": lambda f: index(f, "../a.safetensors"),
    "lacks layers.0": lambda f: store(f, {GATE: None}),
    "integers": lambda f: store(f, {GATE: torch.ones(96, 32, dtype=torch.int8)}),
    "either of": lambda f: store(f, {GATE.removeprefix("model."): torch.ones(96, 32)}),
}


@pytest.mark.parametrize("reason", UNREADABLE)
def test_what_cannot_be_read_is_said(reason, folder):
    UNREADABLE[reason](folder)
    assert reason in layout_of(open_checkpoint(folder)).unread


def test_tensors_that_the_architecture_lacks_are_extra_but_buffers_and_heads_are_not(folder):
    added = ["model.layers.0.mlp.adapter.weight", "model.layers.0.mlp.gate_proj.bias"]
    harmless = ["model.layers.0.self_attn.rotary_emb.inv_freq", "score.weight"]
    store(folder, {name: torch.ones(96) for name in added + harmless})
    layout = layout_of(open_checkpoint(folder))
    assert (layout.extra, layout.unread) == (added, None)


@pytest.mark.parametrize("settings", [{"intermediate_size": 95}, {"num_hidden_layers": 1}])
def test_more_than_the_configuration_says_is_extra(settings, folder):
    configure(folder, **settings)
    assert "model.layers.1.mlp.down_proj.weight" in layout_of(open_checkpoint(folder)).extra


def test_a_folder_that_is_no_model_is_refused(tmp_path):
    with pytest.raises(FeintError, match=r"no config\.json"):
        open_checkpoint(tmp_path)
    (tmp_path / "config.json").write_text("[1")
    with pytest.raises(FeintError, match="JSON object"):
        open_checkpoint(tmp_path)
