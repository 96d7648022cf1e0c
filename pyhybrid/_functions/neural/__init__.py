"""Losses, norms and attention: what `torch.nn` calls, on sparse and masked tensors."""
