"""Tensors reach the extension through DLPack's C functions, or through its Python methods."""

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from grpokern import KVCache
from grpokern.ops import decode_attention


class Foreign:
    """A producer with the Python methods alone."""

    def __init__(self, tensor):
        self.shape, self.__dlpack__, self.__dlpack_device__ = tensor.shape, tensor.__dlpack__, tensor.__dlpack_device__


def attend(backend, wrap, **options):
    """Returns the result, which for a first token is its value, and that value."""
    cache = KVCache(1, 2, 64, 64, dtype=backend.dtype, device=backend.device)
    sequences = [cache.add(), cache.add()]
    x = torch.randn(2, 2, 64, dtype=backend.dtype, device=backend.device)
    return decode_attention(wrap(x), wrap(x), wrap(x), cache.step(sequences, q_heads=2), 0, **options), x


@pytest.mark.parametrize("wrap", [torch.detach, torch.nn.Parameter, Foreign])
def test_a_tensor_is_read_and_given_back(backend, wrap):
    out, x = attend(backend, wrap)
    assert torch.equal(out, x) and not out.requires_grad
    memory = StorageWeakRef(x.untyped_storage())
    del x
    assert memory.expired()


def test_an_output_that_requires_a_gradient_is_refused(backend):
    out = torch.zeros(2, 2, 64, dtype=backend.dtype, device=backend.device, requires_grad=True)
    with pytest.raises(TypeError, match="out requires a gradient"):
        attend(backend, torch.detach, out=out)
    assert not out.any()


@pytest.mark.parametrize("wrap", [torch.Tensor.to_sparse, lambda x: x.to("meta")], ids=["sparse", "meta"])
def test_a_tensor_that_cannot_be_exported_is_named_in_one_line(backend, wrap):
    with pytest.raises(TypeError, match=r"^q can't be read as a DLPack tensor: [^\n]*$"):
        attend(backend, wrap)


def freed(x):
    x = x.clone()
    view = x[1:]
    x.untyped_storage().resize_(0)  # as FSDP does between passes
    return view


def hollow(x):
    class Hollow(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda *_: NotImplemented)

    return torch.Tensor._make_wrapper_subclass(Hollow, x[1:].shape, x.stride(), 128, dtype=x.dtype, device=x.device)


@pytest.mark.parametrize("view_of", [freed, hollow])
def test_a_view_that_starts_inside_no_memory_is_refused(backend, view_of):
    with pytest.raises(ValueError, match="q has no memory"):
        attend(backend, lambda x: view_of(torch.cat([x[:1], x])))
