"""A layer shares a pass, or loses its padding, only if it is known to treat each token by itself.

The tests of a real quantiser are skipped where it is not installed. CI installs them for this file alone.
"""

import json

import diffusers
import pytest
import torch
from torch import nn

import cfgcache
from cfgcache.integrations.common.quantised import is_token_wise
from tests.fixtures.harness import assert_falls_back, build, predictions, rewritten, worst_error
from tests.fixtures.probes import budgeted

QUIET = pytest.mark.filterwarnings("ignore::cfgcache.FallbackWarning")


def rounded(x):
    scale = x.abs().max() / 7
    return (x / scale).round() * scale


def new_layer_in_diffusers(layer):
    forward = rewritten(nn.Linear, "forward", lambda stock, self, x: stock(self, rounded(x)))
    layer.__class__ = type("NewLinear", (nn.Linear,), {"forward": forward, "__module__": "diffusers.quantizers.new"})


def new_call(layer):
    layer.__class__ = type("Mine", (nn.Linear,), {"__call__": lambda self, x: nn.Linear.__call__(self, rounded(x))})


class NewWeight(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is nn.functional.linear:
            return function(rounded(args[0]), args[1].as_subclass(torch.Tensor), *args[2:])
        return super().__torch_function__(function, types, args, kwargs)


def new_weight(layer):
    layer.weight = nn.Parameter(layer.weight.detach().as_subclass(NewWeight), requires_grad=False)


def reading(weight):
    """A callback that touches a weight, after which the model is looked at in every step."""

    def callback(*_):
        weight.sum()
        return {}

    return callback


def block_layers(model):
    found = model.named_modules()
    return {name: layer for name, layer in found if type(layer) is nn.Linear and "blocks" in name}


@pytest.mark.parametrize("quantise", [new_layer_in_diffusers, new_call, new_weight])
@pytest.mark.parametrize("name", ["flux", "qwen-image-padded", "sana"])
def test_a_quantiser_that_nobody_has_listed_stays_on_stock(name, quantise):
    case = build(name)
    for layer in block_layers(case.denoiser).values():
        quantise(layer)
    assert not assert_falls_back(case, "may quantise its input", output_type="latent").applied


def test_a_layer_that_rearranges_itself_in_its_first_pass_costs_no_restart(monkeypatch):
    def forward(stock, self, x):
        if self is layer and self.bias is not None:
            self.moved_bias, self.bias = self.bias.detach(), None
        return stock(self, x)

    case = build("flux")
    layer = case.denoiser.proj_out
    monkeypatch.setattr(nn.Linear, "forward", rewritten(nn.Linear, "forward", forward))
    report = budgeted(case, callback_on_step_end=reading(layer.weight))[1]
    assert layer.bias is None and not report.restarts and report.spent == 0.5


def comfy(model, folder, marker=None, input_scale=None):
    from safetensors.torch import save_file

    pytest.importorskip("comfy_kitchen")
    if not hasattr(diffusers, "ComfyQuantizationConfig"):
        pytest.skip("this diffusers reads no ComfyUI files")
    weights = model.state_dict()
    for name in block_layers(model):
        scale = weights[f"{name}.weight"].abs().max().float() / 448
        weights[f"{name}.weight"] = (weights[f"{name}.weight"].float() / scale).to(torch.float8_e4m3fn)
        weights[f"{name}.weight_scale"] = scale
        text = json.dumps({"format": "float8_e4m3fn", **(marker or {})})
        weights[f"{name}.comfy_quant"] = torch.tensor(list(text.encode()), dtype=torch.uint8)
        if input_scale:
            weights[f"{name}.input_scale"] = torch.tensor(input_scale)
    save_file(weights, folder / "fp8.safetensors")
    model.save_config(folder)
    settings = {"config": str(folder), "quantization_config": diffusers.ComfyQuantizationConfig()}
    return type(model).from_single_file(str(folder / "fp8.safetensors"), **settings)


def bitsandbytes(model, kind, **settings):
    """By hand, since diffusers' loader asks for a GPU."""
    for name, layer in block_layers(model).items():
        sizes = layer.in_features, layer.out_features
        quantised = getattr(pytest.importorskip("bitsandbytes.nn"), kind)(*sizes, **settings)
        quantised.load_state_dict(layer.state_dict())
        model.set_submodule(name, quantised.to("cpu"))
    return model


def torchao(model, config, **settings):
    quantization = pytest.importorskip("torchao.quantization")
    quantization.quantize_(model, getattr(quantization, config)(**settings))
    return model


def quanto(model):
    library = pytest.importorskip("optimum.quanto")
    library.quantize(model, weights=library.qint8)
    library.freeze(model)
    return model


TOKEN_WISE = {
    "ComfyUI fp8 with stored scales": lambda model, folder: comfy(model, folder, input_scale=0.05),
    "ComfyUI fp8, weights only": lambda model, folder: comfy(model, folder, {"full_precision_matrix_mult": True}),
    "NF4": lambda model, _: bitsandbytes(model, "LinearNF4", compute_dtype=torch.bfloat16),
    "torchao, weights only": lambda model, _: torchao(model, "Int8WeightOnlyConfig"),
    "quanto": lambda model, _: quanto(model),
}
OTHERS = {
    "ComfyUI fp8": comfy,
    "LLM.int8": lambda model, _: bitsandbytes(model, "Linear8bitLt", has_fp16_weights=False, threshold=6.0),
    "torchao, dynamic": lambda model, _: torchao(model, "Int8DynamicActivationInt8WeightConfig"),
}


def quantised_flux(quantise, folder):
    sizes = {"num_attention_heads": 8, "attention_head_dim": 16, "axes_dims_rope": (4, 6, 6), "in_channels": 64}
    case = build("flux", num_layers=1, num_single_layers=1, joint_attention_dim=64, pooled_projection_dim=64, **sizes)
    case.to("cpu", torch.bfloat16)
    case.pipe.transformer = quantise(case.denoiser, folder).eval()
    return case


@pytest.mark.slow
@pytest.mark.parametrize("name", TOKEN_WISE)
def test_a_listed_quantiser_does_treat_tokens_apart_and_keeps_the_savings(name, tmp_path):
    case = quantised_flux(TOKEN_WISE[name], tmp_path)
    layer, tokens = case.denoiser.transformer_blocks[0].attn.to_q, torch.randn(1, 16, 128).bfloat16()
    others = tokens.clone()
    others[:, 1::2] *= 40
    with torch.no_grad():
        assert torch.equal(layer(tokens)[:, ::2], layer(others)[:, ::2]) and is_token_wise(layer)
    expected = predictions(case, output_type="latent")
    with cfgcache.enable(case.pipe, strict=True) as handle:
        got = predictions(case, output_type="latent")
    assert handle.report().passes_packed and worst_error(got, expected) < 2e-2


@QUIET
@pytest.mark.slow
@pytest.mark.parametrize("name", OTHERS)
def test_any_other_quantiser_gives_stocks_result_and_takes_a_budget(name, tmp_path):
    case = quantised_flux(OTHERS[name], tmp_path)
    report = budgeted(case, output_type="latent", callback_on_step_end=reading(case.denoiser.proj_out.bias))[1]
    assert report.spent == 0.5 and not report.restarts
    expected = predictions(case, output_type="latent")
    with cfgcache.enable(case.pipe) as handle:
        assert worst_error(predictions(case, output_type="latent"), expected) == 0
    assert "may quantise its input" in str(handle.report())
