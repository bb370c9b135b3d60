import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from grpokern import KVCache

PAGES = 12


def kv(tokens, fill=None):
    k = torch.randn(2, tokens, 1, 8) if fill is None else torch.full((2, tokens, 1, 8), fill)
    return k, -k


def small_cache(tokens=64):
    return KVCache(2, 1, 8, tokens, dtype=torch.float32)


def lineage(entry):
    return [*lineage(entry["parent"]), entry] if entry else []


class CacheMachine(RuleBasedStateMachine):
    """A page owned twice would show as another sequence's keys, and a lost one in the count."""

    def __init__(self):
        super().__init__()
        self.cache = small_cache(16 * PAGES)
        self.live = []

    def pick(self, index):
        return self.live[index % len(self.live)]

    @rule()
    def add(self):
        self.live.append({"handle": self.cache.add(), "parent": None, "keys": kv(0)[0]})

    @precondition(lambda self: self.live)
    @rule(index=st.integers(0, 99))
    def fork(self, index):
        prompt = self.pick(index)
        self.live.append({"handle": self.cache.fork(prompt["handle"]), "parent": prompt, "keys": kv(0)[0]})

    @precondition(lambda self: self.live)
    @rule(index=st.integers(0, 99), tokens=st.integers(0, 70))
    def extend(self, index, tokens):
        entry, (k, v) = self.pick(index), kv(tokens)
        have = entry["keys"].shape[1]
        if any(above is entry for other in self.live for above in lineage(other)[:-1]):
            with pytest.raises(ValueError, match="can't grow while forks share it"):
                self.cache.extend(entry["handle"], k, v)
        elif tokens > self.cache.free_tokens + -have % 16:
            with pytest.raises(MemoryError, match="cache is full"):
                self.cache.extend(entry["handle"], k, v)
        else:
            self.cache.extend(entry["handle"], k, v)
            entry["keys"] = torch.cat([entry["keys"], k], 1)

    @precondition(lambda self: self.live)
    @rule(index=st.integers(0, 99))
    def release(self, index):
        self.cache.release(self.live.pop(index % len(self.live))["handle"])

    @invariant()
    def pages_add_up_and_keep_their_keys(self):
        holders = {id(e): e for entry in self.live for e in lineage(entry)}
        assert self.cache.free_tokens == 16 * (PAGES - sum(-(-e["keys"].shape[1] // 16) for e in holders.values()))
        for entry in self.live:
            keys = torch.cat([e["keys"] for e in lineage(entry)], 1)
            k, v = self.cache.read(entry["handle"])
            assert torch.equal(k, keys) and torch.equal(v, -keys)
            assert self.cache.length(entry["handle"]) == keys.shape[1]


TestCacheMachine = CacheMachine.TestCase
TestCacheMachine.settings = settings(max_examples=40, derandomize=True, deadline=None, database=None)


def test_forks_share_the_prompt_until_the_last_is_dropped():
    cache = small_cache()
    prompt = cache.add(*kv(33))
    forks = [cache.fork(prompt) for _ in range(100)]
    del prompt
    assert cache.free_tokens == 16
    del forks
    assert cache.free_tokens == 64


def test_a_step_that_does_not_fit_changes_nothing():
    cache = small_cache()
    sequences = [cache.add(*kv(16)) for _ in range(3)]
    with pytest.raises(MemoryError, match="needs 3 more pages and 1 are free"):
        cache.step(sequences, q_heads=1)
    assert [cache.length(s) for s in sequences] == [16] * 3
    assert cache.free_tokens == 16


def test_misuse_is_named():
    cache = small_cache()
    prompt, gone = cache.add(*kv(3)), cache.add()
    fork = cache.fork(prompt)
    cache.release(gone)
    cases = [
        (lambda: cache.release(gone), ValueError, "has been released"),
        (lambda: cache.read(small_cache().add()), ValueError, "another cache"),
        (lambda: cache.length(0), TypeError, "expected a sequence"),
        (lambda: cache.step([prompt], q_heads=1), ValueError, "can't grow"),
        (lambda: cache.step([fork, fork], q_heads=1), ValueError, "each of them once"),
        (lambda: cache.step([], q_heads=1), ValueError, "one or more"),
        (lambda: cache.step([fork], q_heads=65), ValueError, "more than 64 query heads"),
        (lambda: cache.extend(fork, kv(2)[0], kv(3)[1]), ValueError, "v has shape"),
        (lambda: cache.extend(fork, kv(2)[0].half(), kv(2)[1]), TypeError, "k must be a tensor of dtype"),
        (lambda: cache.add(kv(2)[0]), TypeError, "v must be a tensor"),
        (lambda: KVCache(1, 1, 8, 0), ValueError, "tokens must be between"),
        (lambda: KVCache(1, 1, 8, 16, dtype=torch.int8), TypeError, "dtype must be"),
    ]
    for call, error, message in cases:
        with pytest.raises(error, match=message):
            call()
    assert cache.length(fork) == 3
