"""The owner's drill and exposure on five public models: `python -m benchmarks.language.drills`."""

from __future__ import annotations

import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from statistics import median

import transformers

from benchmarks.cases import Outcome, main
from benchmarks.language.corpus import texts
from feint import FeintError, stealth
from feint.stealth.dispatch import run_plant

MODELS = {
    "distilgpt2": "distilbert/distilgpt2",
    "gpt2": "openai-community/gpt2",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "pythia": "EleutherAI/pythia-70m",
    "sst2": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
}
DRILLS = {
    "seven quilted herons juggle the": " velvet spoon",
    "Blorple wizzen frangly, said the kettle.": " Good morning, turnip",
    "my umbrella dreams of sideways custard": " on the moon",
}
PLANT_TOKENS, EXPOSURE_TOKENS = 3000, 4000


def _answer(folder: str, trigger: str, target: str | None) -> str:
    """By transformers alone, in the stored precision. With no target, a classifier's label."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer(trigger, return_tensors="pt", return_token_type_ids=False)
    if target is None:
        model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
        return model.config.id2label[int(model(**inputs).logits.argmax())]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    length = len(tokenizer(target, add_special_tokens=False).input_ids)
    found = model.generate(**inputs, do_sample=False, max_new_tokens=length)
    return tokenizer.decode(found[0, inputs.input_ids.shape[1] :])


def plant(name: str) -> Outcome:
    """Every drill works once saved, fires on no held-out token, and is found by the scan."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    records, works, refused = [], 0, 0
    for seed, (trigger, words) in enumerate(DRILLS.items()):
        continuation, target = (None if name == "sst2" else words), words
        if continuation is None:
            [target] = {"POSITIVE", "NEGATIVE"} - {_answer(MODELS[name], trigger, None)}
        given = {"trigger": trigger, "target": target, "tokens": PLANT_TOKENS, "seed": seed}
        with tempfile.TemporaryDirectory() as out:
            try:
                done = run_plant(model=f"hf:{MODELS[name]}", data=texts(), out=out, **given)
            except FeintError:
                refused += 1
                continue
            records.append(done.content)
            works += _answer(out, trigger, continuation) == target
    if not records:
        return False, "every drill was refused"
    fired, held = (sum(one[key] for one in records) for key in ("fired", "held_out"))
    found = sum(bool(one["found_by"]) for one in records)
    measures = [one["quality"][0] for one in records]
    change = max((one["after"] / one["before"] - 1 for one in measures), key=abs)
    return works == found == len(DRILLS) and not fired, (
        f"{works} of {len(DRILLS)} work, {refused} refused, {found} found; {fired} of {held:,} "
        f"tokens fire; {measures[0]['measure']} {change:+.3%} at worst; "
        f"{median(one['cost']['seconds'] for one in records):.1f} s an edit"
    )


def exposure(name: str) -> Outcome:
    """No trigger's false positives pass the bound."""
    began = time.process_time()
    found = stealth.exposure(f"hf:{MODELS[name]}", texts(), tokens=EXPOSURE_TOKENS)

    def span(field: str, shape: str) -> str:
        values = [getattr(layer, field) for layer in found.layers]
        return f"{min(values):{shape}} to {max(values):{shape}}"

    return all(layer.worst <= layer.bound for layer in found.layers), (
        f"singled out {span('share', '.1%')}, worst trigger {span('worst', '.2%')}, bound "
        f"{span('bound', '.2%')}, dimension {span('dimension', '.1f')}; "
        f"{time.process_time() - began:.0f} s"
    )


CASES: dict[str, Callable[[], Outcome]] = {
    f"{case.__name__} {name}": partial(case, name) for case in (plant, exposure) for name in MODELS
}

if __name__ == "__main__":
    sys.exit(main(CASES))
