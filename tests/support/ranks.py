"""The two gloo ranks of test_distributed.py. Each runs every case and saves the results."""

import gc
import os
import sys
import warnings
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from accelerate import DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import grpokern
from grpokern._rollout import core
from models import model_with_limit, tiny_model
from passes import layer_calls
from trainers import fix_completions, make_trainer, recorded_rollouts, some_prompts, train, trl

WRAPPERS = ["ddp", "fsdp2"]
SETTINGS = {
    "tied": {"beta": 0.1},
    "untied": {"family": "llama", "num_iterations": 2},
    "lora": {"lora": True, "beta": 0.1},
    "rloo": {"kind": "RLOO"},
    "recurrent": {"family": "qwen3_5_text"},
    "gemma": {"family": "gemma3_text"},
}
SAMPLED = {
    name: SETTINGS[name] | {"eos": list(range(1, 170)), "learning_rate": 0.1}
    for name in ("tied", "lora", "recurrent", "gemma")
}
# Each rank's two prompts in turn: the second rank's rows alone pass a limit of 20.
UNEVEN_PROMPTS = [[3, 4], [5, 6, 7], list(range(10, 40)), [8, 9]]


def trainer_for(folder, family="qwen2", limit=None, eos=None, ranks=2, **settings):
    # TRL's own pass counts left padding as positions, so with a real beta its result depends on the batch.
    model = model_with_limit(limit, beta=1e-9) if limit else tiny_model(family)
    model.generation_config.eos_token_id = eos
    return make_trainer(folder, model=model, gradient_accumulation_steps=4 // ranks, **settings)


def wrapped_trainer(folder, wrapper, checkpointed=False, **settings):
    trainer = trainer_for(folder, ddp_backend="gloo", **settings)
    if wrapper == "fsdp2":  # Accelerate picks FSDP only on an accelerator. From here on its own code runs.
        plugin = FullyShardedDataParallelPlugin(
            fsdp_version=2,
            auto_wrap_policy="transformer_based_wrap",
            # By default, older Accelerate would also look for Qwen3.5's vision block.
            transformer_cls_names_to_wrap=["Qwen3_5DecoderLayer"] if settings.get("family") == "qwen3_5_text" else None,
            reshard_after_forward=True,
            activation_checkpointing=checkpointed,
        )
        AcceleratorState._shared_state.update(distributed_type=DistributedType.FSDP, fsdp_plugin=plugin)
        trainer.is_fsdp_enabled = True
        if trainer.ref_model is not None:
            trainer.ref_model = trl.models.prepare_fsdp(trainer.ref_model, trainer.accelerator)
    return trainer


def checked_train(trainer, wrapper):
    run = train(trainer)
    sharded = any(isinstance(parameter, DTensor) for parameter in trainer.model.parameters())
    assert sharded == (wrapper == "fsdp2")
    assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel) == (wrapper == "ddp")
    return run


def given_completions(folder, wrapper, name, patched):
    trainer = wrapped_trainer(folder, wrapper, **SETTINGS[name])
    return checked_train(fix_completions(grpokern.patch(trainer, strict=True) if patched else trainer), wrapper)


def sampled(folder, wrapper, name):
    trainer = grpokern.patch(wrapped_trainer(folder, wrapper, **SAMPLED[name]), strict=True)
    trainer.generation_config.min_new_tokens = 8 * dist.get_rank()
    with recorded_rollouts() as rollouts:
        run = checked_train(trainer, wrapper)
    engine_calls = []
    for change in (grpokern.unpatch, grpokern.patch):
        with recorded_rollouts() as calls:
            change(trainer).model.eval().generate(input_ids=torch.tensor([[3, 4]]), max_new_tokens=2)
        engine_calls.append(len(calls))
    return run, rollouts, engine_calls


def checkpointed(folder, name):
    """With Accelerate's `fsdp_activation_checkpointing`. Also counts the calls of the training pass."""
    settings = SAMPLED[name] | {"gradient_checkpointing": False}
    trainer = grpokern.patch(wrapped_trainer(folder, "fsdp2", checkpointed=True, **settings), strict=True)
    with recorded_rollouts() as rollouts, layer_calls() as calls:
        run = checked_train(trainer, "fsdp2")
    assert any("CheckpointWrapper" in type(module).__name__ for module in trainer.model.modules())
    if dist.get_rank() == 0:  # alone, so that any communication would hang
        grpokern.patch(grpokern.unpatch(trainer), strict=True)
    gradients = [{k.replace("._checkpoint_wrapped_module", ""): v for k, v in step.items()} for step in run.gradients]
    return run._replace(gradients=gradients), rollouts, calls


def one_rank_masked(folder, wrapper, patched):
    trainer = wrapped_trainer(folder, wrapper, mask_truncated_completions=True)
    trainer = grpokern.patch(trainer, strict=True) if patched else trainer
    return checked_train(fix_completions(trainer, truncated=dist.get_rank()), wrapper)


def one_rank_past_the_limit(folder, wrapper):
    trainer = wrapped_trainer(folder, wrapper, limit=20, prompts=UNEVEN_PROMPTS)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run = checked_train(fix_completions(grpokern.patch(trainer)), wrapper)
    return run, [str(warning.message) for warning in caught if "grpokern" in str(warning.message)]


def one_rollout_past_the_limit(folder, wrapper):
    trainer = wrapped_trainer(folder, wrapper, limit=20, prompts=UNEVEN_PROMPTS, max_steps=1)
    with recorded_rollouts() as rollouts:
        checked_train(grpokern.patch(trainer), wrapper)
    return len(rollouts)


def sharded_by_hand(**options):
    model = tiny_model("llama")
    for module in (*model.model.layers, model.lm_head, model):
        fully_shard(module, **options)
    return model


def rollouts_by_hand(_):
    """The second follows a pass that leaves the root's weights whole, and then an update."""
    model, prompts = sharded_by_hand(), some_prompts(2)
    optimizer = torch.optim.SGD(model.parameters(), 1.0, weight_decay=0.5)
    shards = list(model.parameters())
    with torch.inference_mode():
        first = grpokern.generate(model, prompts, max_new_tokens=2 + 20 * dist.get_rank())
    (0 * grpokern.score(model, first.prompt_ids, first.completion_ids).logprobs.sum()).backward()
    with torch.no_grad():
        model(torch.tensor([[3, 4]]))
    optimizer.step()  # halves every weight
    second = grpokern.generate(model, prompts, max_new_tokens=22 - 20 * dist.get_rank())
    assert all(now is before for now, before in zip(model.parameters(), shards, strict=True))
    return first, second


def engines_by_hand(_):
    """Ranks make different numbers of requests. A trainer's kept cache outlives the gathering of each turn."""
    model, prompts = sharded_by_hand(), [list(range(2, 42))]
    shards = list(model.parameters())
    with core.keeping(model):
        turns = [grpokern.generate(model, prompts, n=2, max_new_tokens=5) for _ in range(2)]
    with grpokern.Engine(model) as engine:
        turns += [engine.generate(prompts, n=2, max_new_tokens=5) for _ in range(2 + dist.get_rank())]
        shards[-1].to_local().data[0, 0] += 1
        with pytest.raises(RuntimeError, match="its shards have changed"):
            engine.generate(prompts)
    assert all(now is before for now, before in zip(model.parameters(), shards, strict=True))
    return turns


def mixed_precision(_):
    """Accelerate's policy, which also rounds what each unit returns."""
    model = sharded_by_hand(mp_policy=MixedPrecisionPolicy(*[torch.bfloat16] * 3))
    out = grpokern.generate(model, some_prompts(4), n=4, max_new_tokens=16, seed=0)
    scores = grpokern.score(model, out.prompt_ids, out.completion_ids, entropy=True)
    scores.logprobs.sum().backward()
    gradients = {name: parameter.grad.full_tensor() for name, parameter in model.named_parameters()}
    return out, scores.logprobs.detach(), gradients


def refusal(_, sharding):
    model = tiny_model("qwen3")
    if sharding == "FSDP1":
        model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True).module
    else:
        mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))
        plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
        parallelize_module(model.model.layers[0].mlp, mesh["tp"], plan)
        if "FSDP2" in sharding:
            fully_shard(model, mesh=mesh["dp"])
    try:
        grpokern.generate(model, [[3, 4]])
    except grpokern.UnsupportedError as error:
        return str(error)


def cases():
    for wrapper in WRAPPERS:
        for patched in (True, False):
            for name in SETTINGS:
                yield given_completions, wrapper, name, patched
            yield one_rank_masked, wrapper, patched
        for name in SAMPLED:
            yield sampled, wrapper, name
        yield one_rank_past_the_limit, wrapper
        yield one_rollout_past_the_limit, wrapper
    yield from [(checkpointed, name) for name in SAMPLED]
    yield from [(rollouts_by_hand,), (engines_by_hand,), (mixed_precision,)]
    yield from [(refusal, sharding) for sharding in ("FSDP1", "tensor", "tensor and FSDP2")]


def main(rank, folder):
    os.environ["RANK"] = os.environ["LOCAL_RANK"] = str(rank)
    store = f"file://{folder}/store"
    dist.init_process_group("gloo", store, timedelta(seconds=90), world_size=2, rank=rank)
    for case, *arguments in cases():
        name = "-".join(map(str, [case.__name__, *arguments]))
        torch.save(case(folder / name, *arguments), folder / f"{name}-{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    import trl.trainer.grpo_trainer

    gc.freeze()
    torch.multiprocessing.start_processes(main, (Path(sys.argv[1]),), nprocs=2, start_method="fork")
