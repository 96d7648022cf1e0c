"""Tests that move their inputs to a device. `pytest --device standin` and `pytest --device cuda` run them."""
