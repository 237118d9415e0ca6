"""A NaN shows where it does in stock, and none outlives its call."""

import math
from unittest import mock

import pytest
import torch

import cfgcache
from tests.fixtures import prompted
from tests.fixtures.harness import build, predictions, worst_error


def failing_once(layer, value):
    """The first product with this layer's weight comes out wrong, as on a GPU with a passing fault."""
    linear, faults = torch.nn.functional.linear, [value]

    def faulty(x, weight, bias=None):
        output = linear(x, weight, bias)
        return output * faults.pop() if weight is layer.weight and faults else output

    return mock.patch.object(torch.nn.functional, "linear", faulty)


def last_layer(model, suffix):
    return [layer for name, layer in model.named_modules() if name.endswith(suffix)][-1]


KEPT = {
    "an encoding": (prompted.stable_diffusion, "text_encoder", "fc2", {}),
    "keys": (lambda: build("pixart-sigma"), "transformer", "attn2.to_k", {}),
    "quantised values": (lambda: build("pixart-sigma"), "transformer", "attn2.to_v", {"kv_bits": 8}),
    "a prefix": (lambda: build("cosmos3"), "transformer", "to_k", {}),
    "modulation": (lambda: build("flux"), "transformer", "norm1.linear", {"tables": True}),
    "an image's latents": (lambda: build("sd-img2img"), "vae", "encoder.mid_block.attentions.0.to_v", {}),
}


@pytest.mark.filterwarnings("ignore::cfgcache.FallbackWarning")
@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("what", KEPT)
def test_the_prompt_cache_keeps_nothing_that_is_not_finite(what, value):
    make, component, suffix, options = KEPT[what]
    case = make()
    with cfgcache.enable(case.pipe, **options):
        expected = predictions(case, output_type="latent")
    with cfgcache.enable(case.pipe, prompt_cache="10MB", **options) as handle:
        with failing_once(last_layer(getattr(case.pipe, component), suffix), value):
            assert predictions(case, output_type="latent")[-1].isnan().any()
        assert "it holds NaN or infinity" in str(handle.report())
        assert worst_error(predictions(case, output_type="latent"), expected) < 1e-4
        case(output_type="latent")
    assert handle.report().prompt_cache_hits and not handle.report().prompt_cache_misses


@pytest.mark.parametrize("projection", ["to_q", "to_k", "to_v"])
@pytest.mark.parametrize("name", ["sana", "pixart-sigma", "ltx", "wan"])
def test_a_nan_in_cross_attention_shows_as_it_does_in_stock(name, projection):
    case = build(name, num_layers=1)
    last_layer(case.denoiser, f"attn2.{projection}").weight.data[0, 0] = math.nan
    assert predictions(case, output_type="latent")[0].isnan().all()
    with cfgcache.enable(case.pipe, strict=True) as handle:
        assert predictions(case, output_type="latent")[0].isnan().all()
    assert "prompt prepared for attention once" in handle.report().applied


def test_a_branch_of_one_key_shows_a_nan_in_that_key():
    case = build("sana", num_layers=1, prompt=(1,))
    last_layer(case.denoiser, "attn2.to_k").weight.data[0, 0] = math.nan
    with cfgcache.enable(case.pipe, strict=True) as handle:
        assert predictions(case, output_type="latent")[0].isnan().all()
    assert not handle.report().attention_calls and handle.report().applied
