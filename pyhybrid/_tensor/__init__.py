"""What the tensor classes share: fill values, metadata, saving, display and conversions."""
