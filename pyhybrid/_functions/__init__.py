"""torch's own operations, for sparse and masked tensors. Each is written once, for both kinds."""
