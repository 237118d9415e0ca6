"""Benchmarks, and the random-weight pipelines that they share with the tests."""
