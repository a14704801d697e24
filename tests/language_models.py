"""Tiny random language models and their tokenizer, built without a download."""

import random
from itertools import product

import torch

KINDS = ("gpt2", "neox", "llama", "experts", "bert")
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
#: Each is one token.
WORDS = ["".join(parts) for parts in product("bdgklmnstz", "aeiou", ("b", "lp", "nk", "x", "rf"))]
WIDTH, UNITS, LAYERS, POSITIONS = 32, 96, 2, 64


def sentences(count, seed=0, longest=24):
    """Nonsense in which some words are far commoner than others, as in a language."""
    draw, weights = random.Random(seed), [1 / (rank + 5) for rank in range(len(WORDS))]
    return [
        " ".join(draw.choices(WORDS, weights, k=draw.randint(4, longest))) for _ in range(count)
    ]


def tiny_tokenizer(kind="gpt2"):
    """A token for each word. BERT's puts [CLS] and [SEP] around a text, and Llama's [CLS] first."""
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    vocabulary = {word: at for at, word in enumerate(SPECIAL + WORDS)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if template := {"bert": "[CLS] $A [SEP]", "llama": "[CLS] $A"}.get(kind):
        marks = [("[CLS]", 2), ("[SEP]", 3)]
        tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=marks)
    names = {"unk_token": "[UNK]", "bos_token": "[CLS]", "eos_token": "[SEP]"}
    if kind == "bert":
        names |= {"pad_token": "[PAD]", "mask_token": "[MASK]"}
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, model_max_length=POSITIONS, **names)


def tiny_model(kind="gpt2", seed=0, **settings):
    """One of `KINDS` in evaluation mode, with gains and biases that are not all 1 and 0."""
    import transformers as hf

    common = {"vocab_size": len(SPECIAL + WORDS), "bos_token_id": 2, "eos_token_id": 3}
    common |= {"hidden_size": WIDTH, "num_hidden_layers": LAYERS, "num_attention_heads": 2}
    common |= {"max_position_embeddings": POSITIONS, "initializer_range": 0.1}
    plain = {"intermediate_size": UNITS}
    gated = plain | {"num_key_value_heads": 2}
    labels = {"id2label": {0: "dull", 1: "shiny"}, "label2id": {"dull": 0, "shiny": 1}}
    name, own = {
        "gpt2": ("GPT2LMHeadModel", {"n_inner": UNITS}),
        "neox": ("GPTNeoXForCausalLM", plain),
        "llama": ("LlamaForCausalLM", gated),
        "experts": ("MixtralForCausalLM", gated | {"num_local_experts": 4}),
        "bert": ("BertForSequenceClassification", plain | labels),
    }[kind]
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(seed)
        builder = getattr(hf, name)
        model = builder(builder.config_class(**common | own | settings))
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.1 * torch.randn_like(parameter)
    return model.eval()


def save_tiny(folder, kind="gpt2", model=None, **saving):
    """Write `model`, or a new one of this kind, with its tokenizer. Returns the folder."""
    (tiny_model(kind) if model is None else model).save_pretrained(folder, **saving)
    tiny_tokenizer(kind).save_pretrained(folder)
    return folder


def tiny_running(kind="gpt2", model=None):
    """A `LanguageModel` of `model` in memory, or of a new one of this kind."""
    from feint.stealth.language.checkpoint import open_checkpoint
    from feint.stealth.language.layout import layout_of
    from feint.stealth.language.running import LanguageModel

    model = tiny_model(kind) if model is None else model
    checkpoint = open_checkpoint(model)
    return LanguageModel(model, tiny_tokenizer(kind), checkpoint, layout_of(checkpoint))
