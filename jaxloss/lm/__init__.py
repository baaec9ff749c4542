"""Cross-entropy, from logits or fused with the output head."""
