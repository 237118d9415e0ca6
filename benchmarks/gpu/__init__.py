"""Everything that needs a GPU, offline and in parts of under 10 minutes: `python -m benchmarks.gpu [PART ...]`."""
