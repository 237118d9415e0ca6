"""The command line."""

import argparse
import gc
import os
import sys
import tempfile
from fnmatch import fnmatchcase
from pathlib import Path

import torch

from . import __doc__ as summary
from .bench import STOP_SECONDS
from .parts import PARTS, TRACED, run, run_isolated
from .results import Results


def main() -> int:
    listing = "parts:\n" + "\n".join(f"  {name:<28}{part.about}" for name, part in PARTS.items())
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu", None, summary, listing, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="a name, or a pattern like 'budget-*'; default: all")
    parser.add_argument("--out", type=Path, metavar="DIR", help="where results.json goes; default: a temporary folder")
    parser.add_argument("--tiny", action="store_true", help="tiny models on the CPU, to test this command")
    parser.add_argument("--seconds", type=float, default=300, help="a part stops its rounds by then; default: 300")
    options = parser.parse_args()

    names = []
    for pattern in options.parts or ["*"]:
        if not (found := [name for name in PARTS if fnmatchcase(name, pattern)]):
            parser.error(f"there is no part {pattern!r}; there are: {', '.join(PARTS)}")
        names += [name for name in found if name not in names]
    if not 0 < options.seconds <= STOP_SECONDS:
        parser.error(f"--seconds must be above 0 and at most {STOP_SECONDS}")
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ.setdefault("CACHE_DIT_LOG_LEVEL", "warning")
    if options.tiny:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        gc.disable()  # tiny models leave little to free, and each sweep walks all that was imported
    elif not torch.cuda.is_available():
        parser.error("torch finds no CUDA GPU. To test this command on the CPU, add --tiny")
    folder = options.out or Path(tempfile.mkdtemp(prefix="cfgcache-gpu-"))
    try:
        results = Results(folder / "results.json")
    except (OSError, ValueError) as error:
        parser.error(f"cannot keep the results in {folder}: {error}")

    for name in names:
        print(f"{name}: {PARTS[name].about}", flush=True)
        if options.tiny:
            with torch.compiler.set_stance("default" if options.parts or name in TRACED else "force_eager"):
                run(name, results, options.seconds, tiny=True)
        else:
            run_isolated(name, results, options.seconds)
    results.show(names)
    return int(any(results.load(name).errors for name in names))


if __name__ == "__main__":
    sys.exit(main())
