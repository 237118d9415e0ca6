"""Benchmarks. Their pipelines come from tests/fixtures."""
