"""Times pyhybrid's public calls beside their fastest peers. Run `python -m benchmarks --help`."""
