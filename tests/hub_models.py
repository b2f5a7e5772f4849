"""Tiny models in folders, with the ports and the files that Optimum exports."""

import json

import numpy as np
import onnx

from tests.support import normal, parse, run

WIDTH, PAD, END, SEPARATOR = 32, 0, 1, 2
WORDS = ["[PAD]", "[END]", "[SEP]", *(f"w{n}" for n in range(3, 64))]
WEIGHTS = {
    "table": normal(64, WIDTH),
    "w": normal(WIDTH, WIDTH) / 4,
    "v": normal(WIDTH, WIDTH, seed=1) / 4,
    "head": normal(WIDTH, 64),
    "last": np.array([2]),
    "one": np.array([1]),
    "along": np.array(1),
}
IDS = "int64[B,T] input_ids"
OWN, CROSS = "past_key_values.0.decoder.key", "past_key_values.0.encoder.key"


def sentences(count, seed=0):
    random = np.random.default_rng(seed)
    return [" ".join(random.choice(WORDS[3:], random.integers(2, 9))) for _ in range(count)]


def ids_of(sentence):
    return [WORDS.index(word) for word in sentence.split()]


def write_folder(folder, models, **configurations):
    from tokenizers import Tokenizer, pre_tokenizers, processors
    from tokenizers.models import WordLevel

    for name, model in models.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        onnx.save(model, folder / name)
    tokenizer = Tokenizer(WordLevel({word: at for at, word in enumerate(WORDS)}, "[SEP]"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.TemplateProcessing(
        single="$A", pair="$A [SEP] $B:1", special_tokens=[("[SEP]", SEPARATOR)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    usual = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "[PAD]"}
    for name, content in {"tokenizer_config": usual, "config": {}, **configurations}.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def _model(text, **changed):
    weights = WEIGHTS | changed
    return parse(text, **{k: x for k, x in weights.items() if f"{k})" in text or f"{k}," in text})


def reranker(ids="B,T"):
    return _model(f"""g (int64[{ids}] input_ids, int64[{ids}] attention_mask,
            int64[{ids}] token_type_ids) => (float[?,1,64] logits) {{
        a = Gather(table, input_ids) b = Gather(table, token_type_ids) e = Add(a, b)
        f = Cast <to = 1> (attention_mask) m = Unsqueeze(f, last) kept = Mul(e, m)
        s = ReduceSum(kept, one) i = Identity(s) logits = MatMul(i, head) }}""")


def encoder(**changed):
    return _model(
        f"""g ({IDS}, int64[B,T] attention_mask) => (float[B,T,32] last_hidden_state) {{
        e = Gather(table, input_ids) p = MatMul(e, w) last_hidden_state = Tanh(p) }}""",
        **changed,
    )


def decoder(*, has_past, **changed):
    """Each token sees the sum of those so far, and that of the encoder's states."""
    ports = f"int64[B,S] encoder_attention_mask, {IDS}, float[B,S,32] encoder_hidden_states"
    outputs = 'float[B,T,64] logits, float[B,U,32] "present.0.decoder.key"'
    cross = '"present.0.encoder.key"'
    body = f""""present.0.decoder.key" = Identity(k) sums = CumSum(k, along)
        {cross} = MatMul(encoder_hidden_states, v)"""
    if has_past:
        ports = f"""int64[B,S] encoder_attention_mask, {IDS},
            float[B,P,32] "{OWN}", float[B,S,32] "{CROSS}" """
        body = f""""present.0.decoder.key" = Concat <axis = 1> ("{OWN}", k)
            sums = ReduceSum("present.0.decoder.key", one)"""
        cross = f'"{CROSS}"'
    else:
        outputs += f", float[B,S,32] {cross}"
    return _model(
        f"""g ({ports}) => ({outputs}) {{
        e = Gather(table, input_ids) k = MatMul(e, w) {body}
        f = Cast <to = 1> (encoder_attention_mask) m = Unsqueeze(f, last) kept = Mul({cross}, m)
        heard = ReduceSum(kept, one) all = Add(sums, heard) t = Tanh(all) h = Add(t, e)
        logits = MatMul(h, head) }}""",
        **changed,
    )


def translator(folder, **changed):
    models = {
        "encoder_model.onnx": encoder(),
        "decoder_model.onnx": decoder(has_past=False),
        "decoder_with_past_model.onnx": decoder(has_past=True),
    }
    models |= {f"{name}.onnx": model for name, model in changed.items()}
    rules = {"decoder_start_token_id": PAD, "eos_token_id": END, "pad_token_id": PAD}
    return write_folder(folder, models, generation_config=rules, config={"n_positions": 16})


def language_model(folder):
    model = _model(f"""g ({IDS}, int64[B,U] attention_mask, int64[B,T] position_ids,
            float[B,P,32] "past_key_values.0.key")
            => (float[B,T,64] logits, float[B,U,32] "present.0.key") {{
        a = Gather(table, input_ids) b = Gather(table, position_ids) e = Add(a, b) k = MatMul(e, w)
        "present.0.key" = Concat <axis = 1> ("past_key_values.0.key", k)
        f = Cast <to = 1> (attention_mask) m = Unsqueeze(f, last) kept = Mul("present.0.key", m)
        s = ReduceSum(kept, one) t = Tanh(s) h = Add(t, e) logits = MatMul(h, head) }}""")
    rules = {"eos_token_id": END}
    return write_folder(
        folder, {"model.onnx": model}, generation_config=rules, config={"n_positions": 16}
    )


def translated(folder, sentence, given=None):
    """Greedy search in plain ONNX Runtime, without cache or padding: the choice at each step."""
    ids = np.array([ids_of(sentence)])
    mask, tokens, choices = np.ones_like(ids), [PAD], []
    encoding, decoding = (onnx.load(folder / f"{n}_model.onnx") for n in ("encoder", "decoder"))
    [states] = run(encoding, {"input_ids": ids, "attention_mask": mask})
    feeds = {"encoder_hidden_states": states, "encoder_attention_mask": mask}
    while len(choices) < 8 and tokens[-1] != END:
        choices.append(run(decoding, feeds | {"input_ids": np.array([tokens])})[0][0, -1].argmax())
        tokens.append((given or choices)[len(choices) - 1])
    return choices
