"""What libraries put on a model by a setting is looked through if it leaves the maths alone, or else named."""

import copy
from unittest import mock

import pytest
import torch
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper as activations
from transformers.integrations.neftune import activate_neftune

import grpokern
from grpokern import UnsupportedError
from models import assert_follows, tiny_model
from passes import layer_calls
from test_generate_errors import probe
from test_score import assert_matches_stock, ragged

accelerate = pytest.importorskip("accelerate")
peft = pytest.importorskip("peft")
trl = pytest.importorskip("trl")


def wrap_layers(model, wrap):
    for index, layer in enumerate(model.model.layers):
        model.model.layers[index] = wrap(layer)


def wrap_parts(model, wrap):
    """As older releases of Accelerate do."""
    for layer in model.model.layers:
        for name, part in list(layer.named_children()):
            layer.register_module(name, wrap(part))


def reentrant(module):
    return activations.checkpoint_wrapper(module, activations.CheckpointImpl.REENTRANT)


def offloaded(module):
    return activations.offload_wrapper(activations.checkpoint_wrapper(module))


@pytest.mark.parametrize(
    ("place", "wrap"),
    [
        (wrap_layers, activations.checkpoint_wrapper),
        (wrap_layers, reentrant),
        (wrap_layers, offloaded),
        (wrap_parts, activations.checkpoint_wrapper),
        (wrap_parts, reentrant),
    ],
)
@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_text", "gemma3_text", "phi3"])
def test_checkpoint_wrappers_are_looked_through_and_still_checkpoint(family, place, wrap):
    model, plain = tiny_model(family), tiny_model(family)
    place(model, wrap)
    assert probe(model) == probe(plain)
    with layer_calls() as calls:
        assert_matches_stock(model, ragged(), stock_model=plain)
    assert calls == dict.fromkeys(["forward", "recomputing"], len(model.model.layers))


def test_what_a_checkpoint_wrapper_holds_is_still_checked():
    class Doubling(activations.CheckpointWrapper):
        def forward(self, *args, **kwargs):
            return 2 * super().forward(*args, **kwargs)

    model = tiny_model("llama")
    with pytest.raises(UnsupportedError, match="CheckpointWrapper is not supported"):
        grpokern.score(activations.checkpoint_wrapper(model), *ragged())
    wrap_layers(model, activations.checkpoint_wrapper)
    with model.model.layers[1].mlp.register_forward_hook(print), pytest.raises(UnsupportedError, match="forward hook"):
        probe(model)
    wrap_layers(model, Doubling)
    with pytest.raises(UnsupportedError, match="Doubling"):
        probe(model)


def aligned(model):
    return accelerate.dispatch_model(model, {"": "cpu"}, force_hooks=True)


def aligned_throughout(model):
    accelerate.hooks.attach_align_device_hook(model, "cpu")
    return model


def autocasting(model):
    """As `Accelerator.prepare` leaves it under mixed precision, but in fp32."""
    accelerator = mock.Mock(native_amp=True, device=model.device, _models=[], fp8_backend=None, device_placement=False)
    accelerator.verify_device_map.return_value = accelerator.multi_device = False
    accelerator.state.dynamo_plugin.backend = accelerate.utils.DynamoBackend.NO
    idle = torch.autocast("cpu", enabled=False)
    with mock.patch("accelerate.accelerator.get_mixed_precision_context_manager", return_value=idle):
        accelerate.Accelerator.prepare_model(accelerator, model, evaluation_mode=True)
    assert "_original_forward" in vars(model)
    return model


def with_fused_head(model):
    trl.trainer.utils.add_fused_lm_head(model)
    return model


def with_offloading(model):
    from trl.models.activation_offloading import get_act_offloading_ctx_manager

    get_act_offloading_ctx_manager(model, use_streams=False)
    assert model.lm_head._forward_hooks
    return model


def with_input_gradients(model):
    model.enable_input_require_grads()
    return model


def regional(model):
    return accelerate.utils.compile_regions(model, backend="eager")


def with_idle_neftune(model):
    activate_neftune(model, 5.0)
    return model


@pytest.mark.parametrize(
    "changes",
    [
        [aligned],
        [aligned_throughout],
        [with_offloading, with_input_gradients, with_idle_neftune],
        [aligned, with_fused_head, autocasting, with_fused_head, autocasting],
        [with_fused_head, autocasting, regional],
        [regional],
    ],
    ids=lambda changes: "+".join(change.__name__ for change in changes),
)
def test_what_leaves_the_maths_alone_is_looked_through(changes):
    model, plain = tiny_model("llama"), tiny_model("llama")
    for change in changes:
        model = change(model)
    assert probe(model) == probe(plain)
    with torch.compiler.set_stance("force_eager"):
        assert_matches_stock(model, ragged(), stock_model=plain)
    assert probe(model) == probe(plain)


@pytest.mark.parametrize("above", [False, True], ids=["beneath", "above"])
@pytest.mark.parametrize("change", [aligned, autocasting, with_fused_head])
def test_a_librarys_wrapper_hides_no_foreign_forward(change, above):
    model = change(tiny_model("llama")) if above else tiny_model("llama")
    stock = model.forward
    model.forward = lambda *args, **kwargs: stock(*args, **kwargs)
    with pytest.raises(UnsupportedError, match="forward of the model was replaced"):
        probe(model if above else change(model))


def borrow_forward(model):
    model.model.layers[1].mlp.forward = model.model.layers[0].mlp.forward


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (accelerate.cpu_offload, "AlignDevicesHook for offloaded weights"),
        (lambda model: accelerate.cpu_offload_with_hook(model, "cpu"), "Accelerate's CpuOffload"),
        (
            lambda model: accelerate.big_modeling.attach_layerwise_casting_hooks(model, torch.bfloat16, torch.float32),
            "LayerwiseCastingHook",
        ),
        (lambda model: activate_neftune(model.train(), 5.0), "NEFTune"),
        (lambda model: torch.nn.utils.parametrizations.weight_norm(model.lm_head), "ParametrizedLinear"),
        (lambda model: setattr(model.model.layers[1].mlp, "act_fn", torch.nn.GELU()), "activation of .*mlp is a GELU"),
        (borrow_forward, "layers.1.mlp was replaced"),
    ],
)
def test_the_rest_is_refused_by_name(change, reason):
    model = tiny_model("llama")
    change(model)
    with pytest.raises(UnsupportedError, match=reason):
        probe(model)


def test_neftune_is_not_scored_since_packing_would_change_its_noise():
    with pytest.raises(UnsupportedError, match="NEFTune"):
        grpokern.score(with_idle_neftune(tiny_model("llama")).train(), *ragged())


def test_a_mixed_peft_model():
    def lora():
        return peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)

    model = peft.get_peft_model(tiny_model("llama"), lora(), "first", mixed=True).eval()
    model.add_adapter("second", lora())
    model.set_adapter(["first", "second"])
    merged = copy.deepcopy(model).merge_and_unload()
    assert_follows(merged, grpokern.generate(model, [[3, 4, 5]], n=2, max_new_tokens=6))
    assert_matches_stock(model, ragged())
    ids = torch.tensor([[3, 4, 5]])
    assert grpokern.patch(model, strict=True).generate(ids).equal(merged.generate(ids))
    model.add_adapter("third", peft.LoHaConfig(target_modules=["v_proj"]))
    with pytest.raises(UnsupportedError, match=r"v_proj is a peft.tuners.loha"):
        model.generate(ids)
