"""The output head: statistics, losses and gradients of ``hidden @ kernel``, without the full logits."""
