"""The Triton kernel's registers and shared memory on real GPUs: `python -m benchmarks.builds [--all]`."""

from tests.engine.builds import main

if __name__ == "__main__":
    main()
