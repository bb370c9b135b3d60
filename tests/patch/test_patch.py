"""A patched model's generate against the stock one."""

import copy
import inspect
import pickle
import warnings

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from scipy.stats import chi2_contingency
from transformers import (
    AutoModelForCausalLM,
    DynamicCache,
    GenerationConfig,
    GPT2Config,
    GPT2LMHeadModel,
    LogitsProcessorList,
    StoppingCriteriaList,
    TextStreamer,
)

import grpokern
from grpokern._rollout import core
from models import FAMILIES, VOCAB, letter_tokenizer, model_with_limit, random_prompts, tiny_model

EOS = list(range(0, 24, 2))


def left_padded(*lengths, pad=0, device="cpu"):
    width = max(lengths)
    ids = torch.tensor([[pad] * (width - len(row)) + row for row in random_prompts(*lengths)])
    mask = torch.arange(width) >= width - torch.tensor(lengths)[:, None]
    return {"input_ids": ids.to(device), "attention_mask": mask.long().to(device)}


def both(model, *args, **kwargs):
    stock = grpokern.unpatch(model).generate(*args, **kwargs)
    return grpokern.patch(model, strict=True).generate(*args, **kwargs), stock


STYLES = {
    "default length": {},
    "max_new_tokens": {"max_new_tokens": 9},
    "max_length counts padding": {"max_length": 75},
    "one EOS": {"max_new_tokens": 60, "eos_token_id": 4},
    "all rows end early": {"max_new_tokens": 90, "eos_token_id": list(range(60)), "pad_token_id": 77},
    "pad defaults to the first EOS": {"max_new_tokens": 30, "eos_token_id": EOS[::-1]},
    "min_new_tokens": {"max_new_tokens": 30, "min_new_tokens": 12, "eos_token_id": list(range(90))},
    "min_length": {"max_new_tokens": 30, "min_length": 72, "eos_token_id": list(range(90))},
    "penalty": {"max_new_tokens": 40, "repetition_penalty": 1.4},
    "a penalty that rewards the padding": {"max_new_tokens": 20, "repetition_penalty": 0.05},
    "suppress_tokens": {"max_new_tokens": 20, "suppress_tokens": [*range(150), 5000]},
    "sequence_bias comes before the penalty": {
        "max_new_tokens": 20,
        "sequence_bias": [[[7], 9.0], [[200], 6.0], [[30], -4.0]],
        "repetition_penalty": 2.0,
        "suppress_tokens": [200],
    },
    "bad words of one token": {"max_new_tokens": 20, "bad_words_ids": [[token] for token in range(150)]},
    "greedy ignores sampling values": {"max_new_tokens": 9, "temperature": 5.0, "top_k": 3},
    "top_k 1": {"max_new_tokens": 9, "do_sample": True, "top_k": 1, "num_return_sequences": 3},
    "top_p 0": {"max_new_tokens": 9, "do_sample": True, "top_p": 0.0, "renormalize_logits": True},
    "config": {"generation_config": GenerationConfig(max_new_tokens=14, eos_token_id=EOS, pad_token_id=1)},
    "config and argument": {"generation_config": GenerationConfig(max_new_tokens=14), "max_new_tokens": 3},
    "no cache": {"max_new_tokens": 5, "use_cache": False, "synced_gpus": False},
    "static cache": {"max_new_tokens": 5, "cache_implementation": "static"},
    "empty lists": {"max_new_tokens": 5, "logits_processor": LogitsProcessorList(), "streamer": None},
    "stop_strings": {
        "max_new_tokens": 60,
        "eos_token_id": 4,
        "stop_strings": ["q", "ca", "xb"],
        "tokenizer": letter_tokenizer(),
    },
    "stop_strings in a config": {
        "generation_config": GenerationConfig(max_new_tokens=60, eos_token_id=4, stop_strings="f"),
        "tokenizer": letter_tokenizer(),
    },
}


@pytest.mark.parametrize("style", STYLES)
def test_call_styles(style):
    ours, stock = both(tiny_model("qwen2"), **left_padded(1, 7, 65, 7), **STYLES[style])
    assert ours.dtype == stock.dtype and ours.tolist() == stock.tolist()


@pytest.mark.parametrize("family", FAMILIES)
def test_inputs_and_results_in_other_forms(family):
    model, ids = tiny_model(family), torch.tensor([[3, 3, 9, 8], [5, 6, 7, 8]])
    model.generation_config.update(max_new_tokens=12, eos_token_id=EOS, pad_token_id=3, bos_token_id=1)
    assert torch.equal(*both(model, ids))  # the mask is inferred from the pad token
    assert torch.equal(*both(model, ids.int(), GenerationConfig(max_new_tokens=4)))
    assert torch.equal(*both(model))
    ours, stock = both(model, inputs=ids, return_dict_in_generate=True)
    assert type(ours) is type(stock) and torch.equal(ours.sequences, stock.sequences)


def test_left_padded_rows_equal_themselves_alone():
    model, batch = grpokern.patch(tiny_model("llama"), strict=True), left_padded(1, 7, 65)
    together = model.generate(**batch, max_new_tokens=20)[:, 65:]
    for row, length in enumerate((1, 7, 65)):
        assert torch.equal(
            model.generate(batch["input_ids"][row, None, -length:], max_new_tokens=20)[0, length:], together[row]
        )


def test_either_eos_ends_a_row_and_one_in_the_prompt_is_attended_to():
    model, batch = tiny_model("qwen3"), left_padded(5, 9)
    batch["input_ids"][:, -3] = 150
    free = model.generate(**batch, max_new_tokens=8)[:, 9:]
    eos = [150, free[0, 1].item(), free[1, 4].item()]
    ours, stock = both(model, **batch, max_new_tokens=8, eos_token_id=eos, pad_token_id=150)
    assert torch.equal(ours, stock)
    assert ours[:, 9:].tolist() == [[*free[0, :2].tolist(), 150, 150, 150], free[1, :5].tolist()]


@pytest.mark.parametrize(
    ("checkpoint", "call"),
    [
        ({}, {"do_sample": True}),  # HF's own top_k of 50
        ({"do_sample": True, "temperature": 0.7, "top_p": 0.8, "top_k": 20, "repetition_penalty": 1.1}, {}),
        ({"do_sample": True, "temperature": 0.01}, {"temperature": 1.0, "top_k": 0}),
        ({"do_sample": True, "temperature": 0.01}, {"generation_config": GenerationConfig(temperature=1.0, min_p=0.1)}),
    ],
)
def test_sampling_has_the_same_distribution(checkpoint, call):
    model = tiny_model("llama")  # in fp32: 16-bit rounding moves tokens across the top-k and top-p edges
    model.generation_config.update(**checkpoint)
    ids = torch.tensor([[5, 6, 7]] * 3000)
    for draws in zip(*(out[:, 3:].T.cpu() for out in both(model, ids, max_new_tokens=2, **call)), strict=True):
        table = torch.stack([torch.bincount(side, minlength=VOCAB) for side in draws])
        common = table.sum(0) >= 20
        table = torch.cat([table[:, common], 1 + table[:, ~common].sum(1, keepdim=True)], 1)
        assert common.sum() > 3 and chi2_contingency(table).pvalue > 1e-4


def test_torchs_seed_repeats_a_call(backend):
    model, batch = grpokern.patch(tiny_model("llama", backend), strict=True), left_padded(4, device=backend.device)
    torch.manual_seed(1)
    first, second = (model.generate(**batch, do_sample=True) for _ in range(2))
    torch.manual_seed(1)
    assert torch.equal(model.generate(**batch, do_sample=True), first) and not torch.equal(first, second)
    assert first.device.type == backend.device.type


def test_repeated_rows_share_their_prompt(monkeypatch):
    results, run = [], core.run
    monkeypatch.setattr(core, "run", lambda *args: results.append(run(*args)) or results[-1])
    batch = {name: x[[0, 1, 0, 1, 0]] for name, x in left_padded(10, 30).items()}
    grpokern.patch(tiny_model("llama")).generate(**batch, do_sample=True, num_return_sequences=2)
    assert results[0].counters["prefill_tokens"] == 9 + 29


FALLBACKS = {
    "beam search": lambda: {"num_beams": 2},
    "streamer": lambda: {"streamer": TextStreamer(letter_tokenizer())},
    "logits_processor": lambda: {"logits_processor": LogitsProcessorList([lambda _, scores: -scores])},
    "stopping_criteria": lambda: {"stopping_criteria": StoppingCriteriaList([lambda ids, _: ids[:, -1] > 100])},
    "prefix_allowed_tokens_fn": lambda: {"prefix_allowed_tokens_fn": lambda *_: [3, 4]},
    "output_scores": lambda: {"output_scores": True, "return_dict_in_generate": True},
    "NoRepeatNGram": lambda: {"no_repeat_ngram_size": 1},
    "SuppressTokensAtBegin": lambda: {"begin_suppress_tokens": list(range(100))},
    "SequenceBiasLogitsProcessor for sequences": lambda: {"sequence_bias": [[[3], 1.0], [[3, 4], 9.0]]},
    "can't add inf": lambda: {"sequence_bias": [[[3], float("inf")]]},
    "every token": lambda: {"suppress_tokens": list(range(VOCAB))},
    "TypicalLogitsWarper": lambda: {"do_sample": True, "typical_p": 0.5},
    "MaxTimeCriteria": lambda: {"max_time": 1e6},
    "assisted generation": lambda: {"prompt_lookup_num_tokens": 2},
    "position_ids": lambda: {"position_ids": torch.tensor([[0, 5, 9]])},
    "past_key_values": lambda: {"past_key_values": DynamicCache()},
    "not on the left": lambda: {"attention_mask": torch.tensor([[1, 1, 0]])},
}


@pytest.mark.parametrize("reason", FALLBACKS)
def test_what_the_engine_lacks_goes_to_stock_with_one_warning(reason):
    model = tiny_model("llama")

    def call():
        torch.manual_seed(0)
        out = model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=6, **FALLBACKS[reason]())
        return getattr(out, "sequences", out).tolist()

    stock = call()
    grpokern.patch(model)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        assert call() == call() == stock
    ours = [str(warning.message) for warning in seen if "grpokern" in str(warning.message)]
    assert len(ours) == 1 and reason in ours[0]
    grpokern.patch(model, strict=True)
    with pytest.raises(grpokern.UnsupportedError, match=reason):
        call()


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=12, vocab_size=9)).eval(), "GPT2LMHeadModel"),
        (lambda: model_with_limit(4), "scales its queries"),
        (
            lambda: get_peft_model(
                tiny_model("llama"), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
            ),
            "PROMPT_TUNING",
        ),
    ],
)
def test_an_unsupported_model_stays_stock(build, reason):
    model, options = build(), {"input_ids": torch.tensor([[5, 6, 7]]), "max_new_tokens": 6}
    stock = model.generate(**options)
    with pytest.warns(UserWarning, match=reason):
        assert torch.equal(grpokern.patch(model).generate(**options), stock)
    with pytest.raises(grpokern.UnsupportedError, match=reason):
        grpokern.patch(model, strict=True).generate(**options)


def test_mistakes_are_still_errors():
    model, ids = grpokern.patch(tiny_model("llama")), torch.tensor([[5, 6, 7]])
    cases = [({"max_tokens": 5}, "max_tokens"), ({"max_length": 2}, "max_length"), ({"stop_strings": "a"}, "tokenizer")]
    for options, message in [*cases, ({"do_sample": True, "temperature": 0.0}, "temperature")]:
        with pytest.raises(ValueError, match=message):
            model.generate(ids, **options)
    with pytest.raises(ValueError, match=f"input_ids has the token id {VOCAB}"):
        model.generate(torch.tensor([[VOCAB]]))
    with pytest.raises(TypeError, match="no generate method"):
        grpokern.patch(torch.nn.Linear(1, 1))


def test_train_mode_with_checkpointing_changes_nothing():
    model, batch = tiny_model("qwen3"), left_padded(3, 8)
    expected = model.generate(**batch)
    model.train().gradient_checkpointing_enable()
    config = model.config.to_dict()
    assert torch.equal(grpokern.patch(model, strict=True).generate(**batch), expected)
    assert model.training and model.is_gradient_checkpointing and model.config.to_dict() == config
    model(**batch, labels=batch["input_ids"]).loss.backward()
    assert all(parameter.grad.any() for parameter in model.parameters())


def test_a_peft_model(monkeypatch):
    config = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    model, batch = get_peft_model(tiny_model("qwen2"), config), left_padded(3, 8)
    assert torch.equal(*both(model, **batch))
    with model.disable_adapter():
        assert torch.equal(*both(model, **batch))
    monkeypatch.delattr(core, "run")
    with pytest.raises(AttributeError):  # so it did run on the engine
        model.generate(**batch)


def test_copies_saving_and_unpatching(tmp_path):
    model, batch = tiny_model("llama"), left_padded(3, 8)
    attributes, signature, expected = set(vars(model)), inspect.signature(model.generate), model.generate(**batch)
    assert grpokern.patch(grpokern.patch(model), strict=True) is model
    assert inspect.signature(model.generate) == signature
    model.save_pretrained(tmp_path)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model)), AutoModelForCausalLM.from_pretrained(tmp_path)]
    model.lm_head.weight.data.neg_()
    assert all(torch.equal(other.generate(**batch), expected) for other in copies)
    for other in copies[:2]:
        with pytest.raises(grpokern.UnsupportedError):
            other.generate(**batch, num_beams=2)
    assert grpokern.unpatch(grpokern.unpatch(model)) is model and set(vars(model)) == attributes


def test_a_stored_pickle_of_the_hook_opens():
    hook = pickle.loads(b"cgrpokern._hf_generate\nPatchedGenerate\n(Vmodel\nNI01\nNtR.")
    assert (hook.model, hook.replaced, hook.strict, hook.refusal) == ("model", None, True, None)


def test_prompt_tuning_added_after_the_patch_is_not_skipped():
    base = grpokern.patch(tiny_model("llama"), strict=True)
    model = get_peft_model(base, PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(grpokern.UnsupportedError, match="PROMPT_TUNING"):
        model.generate(input_ids=torch.tensor([[5, 6, 7]]), max_new_tokens=2)
