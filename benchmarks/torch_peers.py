"""PyTorch's ways to take the same losses and gradients on a GPU, as calls to time. They take JAX's arrays."""

import functools
import importlib.util

import numpy as np


def heads(hidden, kernel, labels, sparse_labels):
    """`torch.compile`, and Liger and Cut CE if they are installed. There are none if PyTorch has no GPU."""
    import torch

    if not torch.cuda.is_available():
        return {}
    head, labels = [_tensor(x).requires_grad_() for x in (hidden, kernel.T)], (_tensor(labels), _tensor(sparse_labels))
    plain = torch.compile(lambda x, w, y: torch.nn.functional.cross_entropy((x @ w.T).float(), y), dynamic=False)
    found = {"torch.compile": _step(plain, head, labels[0])}
    if importlib.util.find_spec("liger_kernel"):
        found["Liger"] = _step(_liger_loss("LigerFusedLinearCrossEntropyLoss"), head[::-1], labels[0])
    if importlib.util.find_spec("cut_cross_entropy"):
        from cut_cross_entropy import linear_cross_entropy

        cut = functools.partial(linear_cross_entropy, filter_eps=None)  # its filter gains nothing on random inputs
        found |= {"Cut CE": _step(cut, head, labels[0]), "Cut CE with 60% ignored": _step(cut, head, labels[1])}
    return found


def liger(module, *arrays, **options):
    """One of Liger's modules, whose first two arguments are the ones to differentiate."""
    tensors = list(map(_tensor, arrays))
    return _step(_liger_loss(module, **options), [x.requires_grad_() for x in tensors[:2]], *tensors[2:])


def mixtral_balance(logits, k):
    """transformers' Mixtral loss over k, eager and compiled."""
    import torch
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    def loss(x):
        return load_balancing_loss_func((x,), x.shape[-1], k) / k

    torch.compiler.reset()
    trained = [_tensor(logits).requires_grad_()]
    return {"transformers": _step(loss, trained), "torch.compile": _step(torch.compile(loss, dynamic=False), trained)}


def _liger_loss(module, **options):
    import liger_kernel.transformers

    loss_fn = getattr(liger_kernel.transformers, module)(**options)
    return lambda *tensors: getattr(output := loss_fn(*tensors), "loss", output)


def _tensor(array):
    import torch

    dtype = np.dtype(np.int64) if array.dtype.kind == "i" else array.dtype
    host = np.array(array, np.int64 if dtype == np.int64 else np.float32, order="C")  # NumPy has no bfloat16 to share
    return torch.from_numpy(host).to("cuda", getattr(torch, dtype.name))


def _step(loss, trained, *others):
    """A call that gives the loss and its gradients by the `trained` tensors."""
    import torch

    def call():
        value = loss(*trained, *others)
        return [_Pending(tensor.detach()) for tensor in (value, *torch.autograd.grad(value, trained))]

    return call


class _Pending:
    """A tensor that ``jax.block_until_ready`` can wait for."""

    def __init__(self, tensor):
        self.tensor = tensor

    def block_until_ready(self):
        importlib.import_module("torch").cuda.synchronize()
        return self

    def __array__(self, dtype=None, copy=None):
        return self.tensor.cpu().numpy().astype(dtype)
