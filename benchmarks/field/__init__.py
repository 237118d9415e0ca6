"""A budget beside other caches and the best papers, at equal FLOPs: `python -m benchmarks.field`."""
