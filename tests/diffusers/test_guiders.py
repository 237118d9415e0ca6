"""Each of diffusers' guiders, on modular pipelines that suit it, in the exact mode and under a budget."""

import inspect
from functools import partial

import diffusers
import pytest

import cfgcache
from tests.fixtures.harness import build, predictions, worst_error
from tests.fixtures.probes import NOT_EXACT, budgeted, frozen, stock
from tests.sweep import catalogue

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings(NOT_EXACT)]

WAN, QWEN, SDXL, LTX2 = "modular-wan", "modular-qwen-image", "modular-sdxl", "LTX2Modular"
SMALL = {WAN: {"frames": 1, "slots": 12}, QWEN: {"size": 32}, SDXL: {"size": 32}}
BLOCKS = {WAN: "blocks", QWEN: "transformer_blocks", SDXL: "mid_block.attentions.0.transformer_blocks"}
WINDOWS = {"default": {}, "start-stop": {"start": 0.25, "stop": 0.75}}
STEPS = 10  # with fewer, the default window of a third branch is empty

_skip = partial(diffusers.LayerSkipConfig, [0])
# These hook some blocks for one branch, and have no default for which. The prefix is that of the branch's own window.
PERTURBING = {
    "AutoGuidance": ("auto_guidance_config", _skip, ""),
    "PerturbedAttentionGuidance": ("perturbed_guidance_config", _skip, "perturbed_guidance_"),
    "SkipLayerGuidance": ("skip_layer_config", _skip, "skip_layer_guidance_"),
    # In diffusers 0.43 it runs its third branch, but never sets its hook.
    "SmoothedEnergyGuidance": (
        "seg_guidance_config",
        partial(diffusers.SmoothedEnergyGuidanceConfig, [0]),
        "seg_guidance_",
    ),
}
# The second of two pipelines is for the exhaustive run.
HOMES = {
    "AdaptiveProjectedGuidance": (WAN, SDXL),
    "AdaptiveProjectedMixGuidance": (WAN, SDXL),
    "AutoGuidance": (WAN, SDXL),
    "ClassifierFreeGuidance": (WAN, SDXL),
    "ClassifierFreeZeroStarGuidance": (WAN, SDXL),
    "FrequencyDecoupledGuidance": (SDXL,),  # it needs latents that are images
    "LTX2Guidance": (LTX2,),
    "MagnitudeAwareGuidance": (QWEN,),  # it needs latents that are tokens
    "PerturbedAttentionGuidance": (QWEN, SDXL),  # it does not know Wan's attention
    "SkipLayerGuidance": (WAN, SDXL),
    "SmoothedEnergyGuidance": (WAN, SDXL),
    "TangentialClassifierFreeGuidance": (WAN, SDXL),
}
_LTX2_SCALES = {"guidance_scale": 3.0, "stg_scale": 1.0, "modality_scale": 3.0, "spatio_temporal_guidance_blocks": [1]}

every_guider = pytest.mark.parametrize(
    ("name", "home"),
    [
        pytest.param(name, home, marks=[pytest.mark.exhaustive] * (home != homes[0]))
        for name, homes in HOMES.items()
        for home in homes
    ],
)
every_window = pytest.mark.parametrize("window", WINDOWS)


def guiders(name, home, window):
    """As keywords of `update_components`."""
    if name == "FrequencyDecoupledGuidance":
        pytest.importorskip("kornia")
    kind, settings = getattr(diffusers.guiders, name), WINDOWS[window]
    if home == LTX2:  # its defaults guide nothing
        return {part: kind(**_LTX2_SCALES, **settings) for part in ("guider", "audio_guider")}
    if name in PERTURBING:
        keyword, config, prefix = PERTURBING[name]
        settings = (
            settings | {prefix + edge: share for edge, share in settings.items()} | {keyword: config(fqn=BLOCKS[home])}
        )
    return {"guider": kind(**settings)}


def pipeline(home):
    return catalogue.build(home) if home == LTX2 else build(home, **SMALL[home])


def guided(name, home, window):
    components, case = guiders(name, home, window), pipeline(home)
    case.pipe.update_components(**components)
    return case


def error(got, expected):
    """CFG-Zero* starts with zeros, which have no relative error."""
    return worst_error(*zip(*[(a, b) for a, b in zip(got, expected, strict=True) if a.any() or b.any()], strict=True))


def test_every_guider_is_tested():
    kinds = [kind for kind in vars(diffusers.guiders).values() if inspect.isclass(kind)]
    assert {kind.__name__ for kind in kinds if issubclass(kind, diffusers.BaseGuidance)} == {*HOMES, "BaseGuidance"}


@every_window
@every_guider
def test_the_exact_mode_gives_stocks_predictions(name, home, window):
    case = guided(name, home, window)
    expected = predictions(case, num_inference_steps=STEPS)
    for pack in (False, True):
        with cfgcache.enable(case.pipe, pack=pack) as handle:
            assert error(predictions(case, num_inference_steps=STEPS), expected) < 1e-4
        report = handle.report()
        if name in PERTURBING and name != "SmoothedEnergyGuidance":
            assert all("has the diffusers hook" in reason for reason in report.fallbacks)
        else:
            assert not report.fallbacks
            assert report.passes_from_cache > 0 or home not in (WAN, SDXL)
            assert (report.passes_packed > 0) == (pack and home in (WAN, QWEN))


@pytest.mark.filterwarnings("ignore:.*its history kept restarting")
@every_window
@every_guider
def test_a_budget_predicts_frozen_branches_exactly(name, home, window):
    case = guided(name, home, window)
    signature = inspect.signature(case.denoiser.forward)
    with frozen(case.pipe) as rows:
        case.denoiser.forward.__signature__ = signature  # modular blocks pick the arguments by it
        expected, stock_rows = stock(case, num_inference_steps=12), sum(rows)
        rows.clear()
        got, report = budgeted(case, num_inference_steps=12)
    assert error(got, expected) < 1e-4
    assert report.passes_predicted > 0 and report.spent == sum(rows) / stock_rows
    assert report.spent == 0.5 or report.restarts
    assert set(report.restarts.values()) <= {"a branch was added", "a branch was dropped"}


@every_guider
def test_a_guider_can_be_swapped_between_calls(name, home):
    case, new = pipeline(home), guiders(name, home, "start-stop")
    old = {part: getattr(case.pipe, part) for part in new}

    def swap_there_and_back():
        calls = []
        for components in (old, new, old):
            case.pipe.update_components(**components)
            calls.append(predictions(case, num_inference_steps=4))
        return calls

    expected = swap_there_and_back()
    assert error(expected[1], expected[0]) > 1e-3, "a guider that stayed would go unseen"
    with cfgcache.enable(case.pipe, pack=True):
        assert all(error(*pair) < 1e-4 for pair in zip(swap_there_and_back(), expected, strict=True))
