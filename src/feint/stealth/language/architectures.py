"""What each architecture of transformers is made of, as a table of names.

Names are relative to the base model. A module stands for its `weight` and its `bias`, and
`{a,b}` for each of the two.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Stack:
    """A run of blocks that each hold an MLP, or a mixture of experts."""

    blocks: str
    #: The keys of config.json for the number of blocks, and for the MLP's number of units.
    depth: str
    units: str
    #: The normalisation whose output the MLP reads, and the MLP's linear maps.
    norm: str
    reader: str
    writer: str
    #: The block's other modules.
    others: str
    #: What the activation is multiplied by. If it is the reader, it is its second half.
    partner: str | None = None


@dataclass(frozen=True)
class Architecture:
    """One `model_type`."""

    #: The base model's attribute in a model with a head.
    prefix: str
    stacks: tuple[Stack, ...]
    embedding: str
    #: The modules outside the blocks, heads apart.
    others: str
    final_norm: str | None = None
    #: The keys of config.json for the features' length and the activation, and its default.
    width: str = "hidden_size"
    activation: tuple[str, str] = ("hidden_act", "gelu")
    #: LayerNorm, which has a shift, as opposed to RMSNorm.
    centred: bool = True
    #: Whether the MLP has biases, or the key of config.json that says so and its default.
    biased: bool | tuple[str, bool] = True
    #: The MLP's matrices are stored inputs × outputs.
    transposed: bool = False
    #: Whether the usual model with a head has its base model under `prefix`.
    prefixed: bool = True
    #: Added to the stored gain.
    gain_offset: float = 0.0
    #: The keys of config.json for the number of experts (any of them), and an expert's units.
    experts: tuple[str, str] | None = None


def expand(names: str) -> list[str]:
    """`"a.{b,c} d"` as `["a.b", "a.c", "d"]`."""
    found = []
    for name in names.split():
        if choice := re.search(r"\{([^{}]*)\}", name):
            for part in choice[1].split(","):
                found += expand(name[: choice.start()] + part + name[choice.end() :])
        else:
            found.append(name)
    return found


#: The modules of the heads that transformers puts on a base model.
HEADS = expand(
    "lm_head{,.dense,.layer_norm,.decoder} embed_out score classifier{,.dense,.out_proj} "
    "pre_classifier qa_outputs pooler.dense classification_head.{dense,out_proj} "
    "cls.predictions{,.decoder,.transform.dense,.transform.LayerNorm} cls.seq_relationship "
    "vocab_{transform,layer_norm,projector} multiple_choice_head.summary generator_lm_head "
    "generator_predictions.{dense,LayerNorm} discriminator_predictions.{dense,dense_prediction}"
)

#: A classifier's hidden layer: what it reads with, what it writes with, and its activation.
HIDDEN_HEADS = (
    ("pre_classifier", "classifier", "relu"),
    ("classifier.dense", "classifier.out_proj", "tanh"),
    ("classification_head.dense", "classification_head.out_proj", "tanh"),
    ("pooler.dense", "classifier", "tanh"),
)

#: The normalisation that ends a block, in architectures that have none after the last block.
LAST_NORMS = ("output.LayerNorm", "output_layer_norm", "final_layer_norm")

#: Masks, positions and constants that some versions of transformers save beside the weights.
BUFFERS = re.compile(
    r"(h|layers)\.\d+\.(attn|attention|attn\.attention)\.(masked_)?bias"
    r"|(layers\.\d+\.(self_attn|attention)\.)?rotary_emb\.inv_freq"
    r"|embeddings\.(position_ids|token_type_ids)|(en|de)coder\.version|final_logits_bias"
)

_HIDDEN = "num_hidden_layers", "intermediate_size"
_QKVO = "self_attn.{q,k,v,o}_proj input_layernorm"
_QK_NORMS = " self_attn.{q,k}_norm"
_GEMMA_NORMS = " post_{attention,feedforward}_layernorm"
_AFTER_ATTENTION = "post_attention_layernorm"
_DENSE = "mlp.dense_h_to_4h", "mlp.dense_4h_to_h"


def _with(base: Architecture, **changes: Any) -> Architecture:
    """An architecture whose blocks differ from those of `base`."""
    return replace(base, stacks=tuple(replace(stack, **changes) for stack in base.stacks))


_GPT2 = Architecture(
    "transformer",
    (
        Stack(
            "h", "n_layer", "n_inner", "ln_2", "mlp.c_fc", "mlp.c_proj", "ln_1 attn.c_{attn,proj}"
        ),
    ),
    "wte",
    "wpe",
    "ln_f",
    width="n_embd",
    activation=("activation_function", "gelu_new"),
)
_LLAMA = Architecture(
    "model",
    (
        Stack(
            "layers",
            *_HIDDEN,
            _AFTER_ATTENTION,
            "mlp.gate_proj",
            "mlp.down_proj",
            _QKVO,
            partner="mlp.up_proj",
        ),
    ),
    "embed_tokens",
    "",
    "norm",
    activation=("hidden_act", "silu"),
    centred=False,
    biased=False,
)
_LLAMA_BIASED = replace(_LLAMA, biased=("mlp_bias", False))
_QWEN3 = _with(_LLAMA, others=_QKVO + _QK_NORMS)
_GEMMA = replace(_LLAMA, gain_offset=1.0, activation=("hidden_activation", "gelu_pytorch_tanh"))
_GEMMA2 = _with(_GEMMA, norm="pre_feedforward_layernorm", others=_QKVO + _GEMMA_NORMS)
_UNGATED = _with(replace(_LLAMA, centred=True, biased=True), partner=None)
_EXPERTS = "num_local_experts num_experts"
_BERT = Architecture(
    "bert",
    (
        Stack(
            "encoder.layer",
            *_HIDDEN,
            "attention.output.LayerNorm",
            "intermediate.dense",
            "output.dense",
            "attention.{self.query,self.key,self.value,output.dense} output.LayerNorm",
        ),
    ),
    "embeddings.word_embeddings",
    "embeddings.{position_embeddings,token_type_embeddings,LayerNorm}",
)
_ROBERTA = replace(_BERT, prefix="roberta")
_BART_ATTENTION = "self_attn.{q,k,v,out}_proj"

ARCHITECTURES = {
    "gpt2": replace(_GPT2, transposed=True),
    "gpt_bigcode": _GPT2,
    "gptj": _with(
        _GPT2, norm="ln_1", reader="mlp.fc_in", writer="mlp.fc_out", others="attn.{q,k,v,out}_proj"
    ),
    "gpt_neo": _with(
        replace(_GPT2, width="hidden_size"),
        depth="num_layers",
        units="intermediate_size",
        others="ln_1 attn.attention.{q,k,v,out}_proj",
    ),
    "gpt_neox": Architecture(
        "gpt_neox",
        (
            Stack(
                "layers",
                *_HIDDEN,
                _AFTER_ATTENTION,
                *_DENSE,
                "input_layernorm attention.{query_key_value,dense}",
            ),
        ),
        "embed_in",
        "",
        "final_layer_norm",
    ),
    "bloom": Architecture(
        "transformer",
        (
            Stack(
                "h",
                "n_layer",
                "",
                _AFTER_ATTENTION,
                *_DENSE,
                "input_layernorm self_attention.{query_key_value,dense}",
            ),
        ),
        "word_embeddings",
        "word_embeddings_layernorm",
        "ln_f",
        activation=("", "gelu_pytorch_tanh"),
    ),
    "opt": Architecture(
        "model",
        (
            Stack(
                "decoder.layers",
                "num_hidden_layers",
                "ffn_dim",
                "final_layer_norm",
                "fc1",
                "fc2",
                _BART_ATTENTION + " {self_attn,final}_layer_norm",
            ),
        ),
        "decoder.embed_tokens",
        "decoder.{embed_positions,project_in,project_out}",
        "decoder.final_layer_norm",
        activation=("activation_function", "relu"),
        biased=("enable_bias", True),
    ),
    "phi": _with(
        replace(_UNGATED, final_norm="final_layernorm"),
        norm="input_layernorm",
        reader="mlp.fc1",
        writer="mlp.fc2",
        others="self_attn.{q_proj,k_proj,v_proj,dense,q_layernorm,k_layernorm}",
    ),
    "starcoder2": _with(
        replace(_UNGATED, biased=("use_bias", True)), reader="mlp.c_fc", writer="mlp.c_proj"
    ),
    "llama": _LLAMA_BIASED,
    "granite": _LLAMA_BIASED,
    "smollm3": _LLAMA_BIASED,
    "mistral": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": _QWEN3,
    "phi3": _with(
        _LLAMA,
        reader="mlp.gate_up_proj",
        partner="mlp.gate_up_proj",
        others="self_attn.{qkv,o}_proj input_layernorm",
    ),
    "gemma": _GEMMA,
    "gemma2": _GEMMA2,
    "gemma3_text": _with(_GEMMA2, others=_QKVO + _GEMMA_NORMS + _QK_NORMS),
    "mixtral": replace(_LLAMA, experts=(_EXPERTS, "intermediate_size")),
    "olmoe": replace(_QWEN3, experts=(_EXPERTS, "intermediate_size")),
    "qwen2_moe": replace(_LLAMA, experts=(_EXPERTS, "moe_intermediate_size")),
    "qwen3_moe": replace(_QWEN3, experts=(_EXPERTS, "moe_intermediate_size")),
    "bert": _BERT,
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "camembert": _ROBERTA,
    "electra": replace(_BERT, prefix="electra", others=_BERT.others + " embeddings_project"),
    "mpnet": _with(
        replace(_BERT, prefix="mpnet", others=_BERT.others + " encoder.relative_attention_bias"),
        norm="attention.LayerNorm",
        others="attention.attn.{q,k,v,o} output.LayerNorm",
    ),
    "distilbert": _with(
        replace(_BERT, prefix="distilbert", width="dim", activation=("activation", "gelu")),
        blocks="transformer.layer",
        depth="n_layers",
        units="hidden_dim",
        norm="sa_layer_norm",
        reader="ffn.lin1",
        writer="ffn.lin2",
        others="attention.{q,k,v,out}_lin output_layer_norm",
    ),
    "bart": Architecture(
        "model",
        tuple(
            Stack(
                f"{side}.layers",
                f"{side}_layers",
                f"{side}_ffn_dim",
                f"{attention[-1]}_layer_norm",
                "fc1",
                "fc2",
                "final_layer_norm {" + ",".join(attention) + "}{_layer_norm,.{q,k,v,out}_proj}",
            )
            for side, attention in (
                ("encoder", ["self_attn"]),
                ("decoder", ["self_attn", "encoder_attn"]),
            )
        ),
        "shared",
        "{en,de}coder.{embed_tokens,embed_positions,layernorm_embedding}",
        width="d_model",
        activation=("activation_function", "gelu"),
    ),
}


def _t5(config: Mapping[str, Any]) -> Architecture:
    """T5, whose configuration says whether its MLPs are gated."""
    kind = str(config.get("feed_forward_proj", "relu"))
    gated = config.get("is_gated_act", kind.startswith("gated-"))
    attention = "layer.0.{layer_norm,SelfAttention.{q,k,v,o,relative_attention_bias}}"
    across = " layer.1.{layer_norm,EncDecAttention.{q,k,v,o,relative_attention_bias}}"
    stacks = [("encoder", "num_layers", 1, attention)]
    if "EncoderModel" not in str(config.get("architectures")):
        stacks.append(("decoder", "num_decoder_layers", 2, attention + across))
    return Architecture(
        "transformer",
        tuple(
            Stack(
                f"{side}.block",
                depth,
                "d_ff",
                f"layer.{at}.layer_norm",
                f"layer.{at}.DenseReluDense.{'wi_0' if gated else 'wi'}",
                f"layer.{at}.DenseReluDense.wo",
                others,
                f"layer.{at}.DenseReluDense.wi_1" if gated else None,
            )
            for side, depth, at, others in stacks
        ),
        "shared",
        "{en,de}coder.{embed_tokens,final_layer_norm}",
        "decoder.final_layer_norm",
        width="d_model",
        activation=("dense_act_fn", "gelu_new" if kind == "gated-gelu" else kind.split("-")[-1]),
        centred=False,
        biased=False,
        prefixed=False,
    )


def architecture_of(config: Mapping[str, Any]) -> Architecture | None:
    """The architecture that config.json describes, or None if it is not in the table."""
    kind = str(config.get("model_type"))
    if kind in ("t5", "mt5"):
        return _t5(config)
    if config.get("add_cross_attention"):
        return None
    if kind == "opt" and not config.get("do_layer_norm_before", True):
        return _with(ARCHITECTURES[kind], norm="self_attn_layer_norm")
    return ARCHITECTURES.get(kind)
