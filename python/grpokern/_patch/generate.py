"""HF's `generate` on our engine. HF still resolves the arguments; we replace only its decoding loop."""

import inspect
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig, GenerationMixin
from transformers.generation.utils import GenerateDecoderOnlyOutput

from _grpokern import UnsupportedError
from grpokern._base.checks import listed
from grpokern._base.public import public
from grpokern._models.decoder import describe, find_decoder, inner_model
from grpokern._models.description import text_config
from grpokern._models.positions import for_lengths
from grpokern._models.sharding import agreed, own_method
from grpokern._patch.biases import BIASES, bias_of
from grpokern._patch.replay import record
from grpokern._rollout import core
from grpokern._rollout.request import TINY, Endings, Ids, build, check_sampling, check_stops

_SIGNATURE = inspect.signature(GenerationMixin.generate)
_TAKEN = {"self", "inputs", "generation_config", "synced_gpus"}  # ranks never wait for each other in a rollout
_DERIVED = {"position_ids", "cache_position", "past_key_values", "cache"}  # fine only when HF made them itself
_IMAGES = ("pixel_values", "pixel_values_videos", "mm_encoder_outputs")
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")  # which a processor gives for text too, as zeros
_PER_STEP_OUTPUTS = ("output_scores", "output_logits", "output_attentions", "output_hidden_states")
_RULES = {
    *("RepetitionPenaltyLogitsProcessor", "MinLengthLogitsProcessor", "MinNewTokensLengthLogitsProcessor"),
    *("TemperatureLogitsWarper", "TopKLogitsWarper", "TopPLogitsWarper", "MinPLogitsWarper", "LogitNormalization"),
    *("MaxLengthCriteria", "EosTokenCriteria"),
    *BIASES,
}


def patch_model(model: Any, *, strict: bool) -> "PatchedGenerate":
    inner = inner_model(model)
    if not hasattr(inner, "generate"):
        raise TypeError(f"model_or_trainer: a {type(inner).__name__} has no generate method")
    refusal = None
    try:
        find_decoder(model)  # now, while its wrappers are in sight
    except UnsupportedError as error:
        if strict:
            raise
        refusal = str(error)
    earlier = vars(inner).get("generate")
    unpatch_model(model)
    vars(inner)["generate"] = hook = PatchedGenerate(inner, vars(inner).get("generate"), strict, refusal)
    if isinstance(earlier, PatchedGenerate) and earlier.strict == strict:
        hook.warned = earlier.warned
    return hook


def unpatch_model(model: Any) -> None:
    attributes = vars(inner_model(model))
    if isinstance(attributes.get("generate"), PatchedGenerate):
        replaced = attributes.pop("generate").replaced
        if replaced is not None:
            attributes["generate"] = replaced


def reason_kind(reason: str) -> str:
    """Without its numbers, so that one warning serves whatever the lengths."""
    return "".join(char for char in reason if not char.isdigit())


@public("grpokern")
class PatchedGenerate:
    """Stands in for one model's `generate`. A copy or a pickle of the model gets its own."""

    def __init__(self, model: Any, replaced: Any, strict: bool, refusal: str | None) -> None:
        self.model, self.replaced, self.strict, self.refusal = model, replaced, strict, refusal
        self.warned: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        # Stored pickles name this class and these arguments, so both must stay.
        return PatchedGenerate, (self.model, self.replaced, self.strict, self.refusal)

    @property
    def __wrapped__(self) -> Any:
        """The stock method, which also gives `inspect` and `help` its signature."""
        return self.replaced or type(self.model).generate.__get__(self.model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._on_engine(*args, **kwargs)
        except UnsupportedError as error:
            if self.strict:
                raise
            reason = str(error)
        self.warn(reason, stacklevel=2)
        return self.__wrapped__(*args, **kwargs)

    def warn(self, reason: str, stacklevel: int) -> None:
        kind = reason_kind(reason)
        if kind not in self.warned:
            self.warned.add(kind)
            outcome = "as things stand generate will raise" if self.strict else "using stock generate"
            warnings.warn(f"grpokern: {outcome}, because of this: {reason}", stacklevel=stacklevel + 1)

    def _on_engine(self, *args: Any, **kwargs: Any) -> Any:
        if self.refusal:
            raise UnsupportedError(self.refusal)
        # PEFT lends the model this method during generate, so it shows a wrapper put on after `patch`.
        find_decoder(getattr(self.model.prepare_inputs_for_generation, "__self__", self.model))
        return _hand_over(self.model, self.replaced, _decode, args, kwargs)


def check_generation(decoder: Any, config: GenerationConfig | None) -> int:
    """Refuses what a call of `generate` with `config` would, whatever its prompts. Returns its new tokens, if set."""
    own = own_method(decoder, "generate")
    stand_in = object.__new__(type(decoder))  # HF may leave a cache on the model
    vars(stand_in).update(vars(decoder))
    ids = torch.zeros(1, 1, dtype=torch.long, device="cpu")
    call = {"input_ids": ids, "attention_mask": ids + 1, "generation_config": config}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they would be about this made-up call
            return int(
                _hand_over(stand_in, own.replaced if isinstance(own, PatchedGenerate) else own, _probe, (), call)
            )
    except UnsupportedError:
        raise
    except Exception:  # HF objects, perhaps for want of an argument. If a real call meets that, it will say so
        return 0


def _probe(
    stops: list[bytes],
    tokenizer: Any,
    model: Any,
    input_ids: torch.Tensor,
    logits_processor: list[Any],
    stopping_criteria: list[Any],
    generation_config: Any,
    **model_kwargs: Any,
) -> int:
    _check_resolved(generation_config, [*logits_processor, *stopping_criteria], model_kwargs)
    bias_of(logits_processor, text_config(model).vocab_size, listed(generation_config.eos_token_id))
    return generation_config.max_new_tokens or 0


def _hand_over(
    model: Any, replaced: Any, decode: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Screens a call of `generate`, and has HF resolve it for `decode`."""
    if replaced is not None or type(model).generate is not GenerationMixin.generate:
        raise UnsupportedError("the model has a generate method of its own")
    named = _SIGNATURE.bind(model, *args, **kwargs).arguments
    options = named.pop("kwargs", {})
    for name in _IMAGES:  # before HF runs the vision tower on them
        if options.get(name) is not None:
            raise UnsupportedError(f"the engine takes text only, and was given images ({name})")
    given = [name for name, value in named.items() if name not in _TAKEN and value is not None and not _empty(value)]
    given += [name for name in (*_DERIVED, "inputs_embeds") if options.get(name) is not None]
    if given:
        raise UnsupportedError(f"the engine doesn't take {given[0]}")

    # HF would act on these before it hands over, and drops the tokenizer on the way.
    def setting(name: str) -> Any:
        values = (getattr(config, name, None) for config in (named.get("generation_config"), model.generation_config))
        return options.get(name, next((value for value in values if value is not None), None))

    if setting("token_healing"):
        raise UnsupportedError("the engine doesn't do token_healing")
    if setting("cache_implementation") in ("paged", "quantized"):
        raise UnsupportedError(f"the engine has no cache_implementation '{setting('cache_implementation')}'")
    stops, tokenizer = [], options.get("tokenizer")
    if setting("stop_strings") is not None and tokenizer is not None:  # without one, HF says what is wrong
        stops = check_stops(setting("stop_strings"))
        kwargs = kwargs | {"stop_strings": None}
    return type(model).generate(model, *args, **kwargs | {"custom_generate": partial(decode, stops, tokenizer)})


def _empty(value: Any) -> bool:
    return isinstance(value, list | dict) and not value


def _decode(
    stops: list[bytes],
    tokenizer: Any,
    model: Any,
    input_ids: torch.Tensor,
    logits_processor: list[Any],
    stopping_criteria: list[Any],
    generation_config: GenerationConfig,
    **model_kwargs: Any,
) -> Any:
    """What HF's sampling loop would return."""
    config: Any = generation_config
    _check_resolved(config, [*logits_processor, *stopping_criteria], model_kwargs)
    eos, width = listed(config.eos_token_id), input_ids.shape[1]
    if stops and not eos and len(input_ids) > 1:
        raise UnsupportedError("with stop_strings and no EOS, HF goes on past the stop")

    bias = bias_of(logits_processor, text_config(model).vocab_size, eos)
    sampled, longest = config.do_sample, config.max_length - width
    with agreed(model):
        penalised = any(map(_penalises_padding, logits_processor))
        rows, paddings = _unpad(input_ids, model_kwargs.get("attention_mask"), text_config(model), penalised)
        for_lengths(describe(model), max(map(len, rows)) + longest - 1, min(map(len, rows)))
    sampling = check_sampling(
        len(rows),
        seed=_draw_seed(model.device) if sampled else 0,
        temperature=_given(config.temperature, 1.0) if sampled else 0.0,
        top_k=_given(config.top_k, 0) if sampled else 0,
        top_p=min(max(_given(config.top_p, 1.0), TINY), 1.0) if sampled else 1.0,
        min_p=_given(config.min_p, 0.0) if sampled else 0.0,
        repetition_penalty=_given(config.repetition_penalty, 1.0),
        min_new_tokens=min(max(_given(config.min_length, 0) - width, _given(config.min_new_tokens, 0), 0), longest),
        max_new_tokens=longest,
    )
    dtype = torch.get_autocast_dtype("cuda") if model.device.type == "cuda" and torch.is_autocast_enabled() else None
    drawn = core.run(model, build(rows, 1, sampling, Endings(eos, stops, tokenizer), bias, paddings), dtype)
    record(rows, drawn)

    pad = int(_given(config.pad_token_id, eos[0] if eos else 0))
    new = np.where(drawn.mask, drawn.tokens.astype(np.int64), pad)
    sequences: Any = torch.cat([input_ids, torch.from_numpy(new).to(input_ids.device)], 1)
    return GenerateDecoderOnlyOutput(sequences=sequences) if config.return_dict_in_generate else sequences


def _given(value: Any, default: Any) -> Any:
    return default if value is None else value


def _draw_seed(device: torch.device) -> int:
    """From the generator that stock sampling would use: trainers seed that one differently on each rank."""
    return int(torch.randint((1 << 63) - 1, (), device=device))


def _check_resolved(config: Any, rules: list[Any], model_kwargs: dict[str, Any]) -> None:
    mode = config.get_generation_mode().value
    if mode not in ("greedy_search", "sample"):
        raise UnsupportedError(f"the engine doesn't do {mode.replace('_', ' ')}")
    for name in _PER_STEP_OUTPUTS:
        if config.return_dict_in_generate and getattr(config, name):
            raise UnsupportedError(f"the engine doesn't do {name}")
    for rule in rules:
        if type(rule).__name__ not in _RULES:
            raise UnsupportedError(f"the engine has no {type(rule).__name__}")
    for name in sorted(
        model_kwargs.keys() - _DERIVED - {"attention_mask", "use_cache", "logits_to_keep", *_PER_STEP_OUTPUTS}
    ):
        value = model_kwargs[name]
        if value is not None and not _empty(value) and (name not in _TOKEN_TYPES or value.any()):
            raise UnsupportedError(f"the engine doesn't take {name}")


def _penalises_padding(rule: Any) -> bool:
    """Older transformers count the padding as repeated tokens. Newer ones give the rule its length to skip."""
    return type(rule).__name__ == "RepetitionPenaltyLogitsProcessor" and rule.prompt_ignore_length is None


def _unpad(
    input_ids: torch.Tensor, mask: torch.Tensor | None, config: Any, penalised: bool
) -> tuple[list[Ids], list[Ids] | None]:
    """Each row's ids, and if `penalised`, those of its padding."""
    ids = input_ids.cpu().numpy()
    kept = np.ones(ids.shape, bool) if mask is None else mask.bool().cpu().numpy()
    if not ids.size or kept.shape != ids.shape:
        raise UnsupportedError(f"input_ids has shape {list(ids.shape)} and attention_mask {list(kept.shape)}")
    if (kept[:, :-1] > kept[:, 1:]).any() or not kept[:, -1].all():
        raise UnsupportedError("attention_mask has padding that is not on the left")
    if kept.sum(1).max() > config.max_position_embeddings:
        raise UnsupportedError(f"a prompt is past the model's context of {config.max_position_embeddings}")
    outside = ids[(ids < 0) | (ids >= config.vocab_size)]
    if outside.size:
        raise ValueError(f"input_ids has the token id {outside[0]}, outside the vocabulary of {config.vocab_size}")
    pairs = list(zip(ids.astype(np.int32), kept, strict=True))
    return [row[keep] for row, keep in pairs], [np.unique(row[~keep]) for row, keep in pairs] if penalised else None
