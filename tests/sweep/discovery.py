"""Finds diffusers' guided pipeline classes, and all of its modular ones."""

import functools
import importlib
import inspect
import re
from pathlib import Path

import diffusers
from diffusers.pipelines.pipeline_utils import DeprecatedPipelineMixin

_ROOT = Path(diffusers.__file__).parent / "pipelines"


@functools.cache
def _modules():
    """Where each class is defined. The top-level namespace has dummies where an optional dependency is missing."""
    found = {}
    for path in sorted(_ROOT.glob("*/pipeline_*.py")):
        if not re.search("deprecated|onnx|flax", str(path.relative_to(_ROOT))):
            names = re.findall(r"^class (\w*Pipeline\w*)\(", path.read_text(encoding="utf-8"), re.MULTILINE)
            module = f"diffusers.pipelines.{path.parent.name}.{path.stem}"
            found |= {name.replace("Pipeline", ""): (module, name) for name in names if "Output" not in name}
    return found


def is_current(name):
    return name.partition("-")[0] in _modules()


def pipeline_class(name):
    """Names leave out the word "Pipeline", and may end in "-variant"."""
    module, full_name = _modules()[name.partition("-")[0]]
    return getattr(importlib.import_module(module), full_name)


def _is_guided(kind):
    if not issubclass(kind, diffusers.DiffusionPipeline) or issubclass(kind, DeprecatedPipelineMixin):
        return False
    names = [*inspect.signature(kind.__call__).parameters, *inspect.signature(kind.__init__).parameters]
    return any(re.search("guidance|guider|cfg|negative", name) for name in names)


def guided_pipelines():
    """The names of the guided classes, and of those that cannot be imported here."""
    guided, unknown = set(), set()
    for name in _modules():
        try:
            if _is_guided(pipeline_class(name)):
                guided.add(name)
        except ImportError:
            unknown.add(name)
    return guided, unknown


def modular_pipelines():
    """The names leave out "Pipeline"."""
    for path in _ROOT.with_name("modular_pipelines").glob("*/modular_pipeline*.py"):
        importlib.import_module(f"diffusers.modular_pipelines.{path.parent.name}.{path.stem}")
    found = [diffusers.ModularPipeline]
    for kind in found:
        found += [each for each in kind.__subclasses__() if each.__module__.startswith("diffusers.")]
    return {kind.__name__.removesuffix("Pipeline") for kind in found} - {"Modular"}
