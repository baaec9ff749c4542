"""PyTorch's ways to take a head's loss and gradients on a GPU: `torch.compile`, and Liger and Cut CE if installed."""

import functools
import importlib.util
from types import SimpleNamespace


def calls(hidden, kernel, labels, sparse_labels):
    """A function to time for each, from NumPy arrays. There are none if PyTorch has no GPU."""
    import torch

    if not torch.cuda.is_available():
        return {}
    head = [torch.from_numpy(x).to("cuda", torch.bfloat16).contiguous().requires_grad_() for x in (hidden, kernel.T)]
    labels, sparse_labels = (torch.from_numpy(x).to("cuda", torch.int64) for x in (labels, sparse_labels))

    def timed(loss, labels):
        def call():
            torch.autograd.grad(loss(*head, labels), head)
            return SimpleNamespace(block_until_ready=torch.cuda.synchronize)

        return call

    plain = torch.compile(lambda x, w, y: torch.nn.functional.cross_entropy((x @ w.T).float(), y), dynamic=False)
    found = {"torch.compile": timed(plain, labels)}
    if importlib.util.find_spec("liger_kernel"):
        from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

        liger = LigerFusedLinearCrossEntropyLoss()
        found["Liger"] = timed(lambda x, w, y: liger(w, x, y), labels)
    if importlib.util.find_spec("cut_cross_entropy"):
        from cut_cross_entropy import linear_cross_entropy

        cut = functools.partial(linear_cross_entropy, filter_eps=None)  # its filter gains nothing on random inputs
        found |= {"Cut CE": timed(cut, labels), "Cut CE with 60% ignored": timed(cut, sparse_labels)}
    return found
