"""Weights that another thread moves to shared memory during a rollout."""

import threading

import torch

import grpokern
from grpokern._rollout import core
from models import random_prompts, tiny_model


def test_a_move_waits_for_the_rollout(monkeypatch):
    model, prompts, call = tiny_model("llama"), random_prompts(5, 9), core.Core.complete
    expected = grpokern.generate(model, prompts, seed=0, max_new_tokens=8)
    mover = threading.Thread(target=model.share_memory)

    def moving_meanwhile(*args):
        mover.start()
        mover.join(0.3)
        assert not any(parameter.is_shared() for parameter in model.parameters())
        return call(*args)

    with monkeypatch.context() as patch:
        patch.setattr(core.Core, "complete", moving_meanwhile)
        assert torch.equal(grpokern.generate(model, prompts, seed=0, max_new_tokens=8).logprobs, expected.logprobs)
    mover.join()
    assert all(parameter.is_shared() for parameter in model.parameters()) and not torch.storage._share_memory_map


def test_rollouts_are_right_while_a_queue_sends_the_weights():
    model, prompts = tiny_model("llama", intermediate_size=8192), random_prompts(5, 9)  # freeing these unmaps them
    expected = grpokern.generate(model, prompts, seed=0, max_new_tokens=4)
    queue = torch.multiprocessing.Queue()
    queue.put([parameter.data for parameter in model.parameters()])
    while queue.empty():
        assert torch.equal(grpokern.generate(model, prompts, seed=0, max_new_tokens=4).logprobs, expected.logprobs)
    assert all(map(torch.equal, queue.get(), model.parameters()))
