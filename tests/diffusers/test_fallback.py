"""What cfgcache does not understand stays on the stock path, and the user is told."""

import functools

import diffusers
import pytest
import torch
from diffusers.models.attention_processor import AttnProcessor, AttnProcessor2_0

import cfgcache
from tests.fixtures.counting import probe
from tests.fixtures.harness import assert_exact, assert_falls_back, build, predictions, worst_error
from tests.fixtures.pipelines import Case


def test_an_unknown_denoiser():
    unet = diffusers.UNet2DModel(
        sample_size=8,
        block_out_channels=(8,),
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
        norm_num_groups=4,
    )
    case = Case(diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler()), {})
    assert assert_falls_back(case, "UNet2DModel is not of a supported family").applied == []


def test_a_subclass_of_a_known_denoiser():
    case = build("sana")
    case.denoiser.__class__ = type("MySana", (type(case.denoiser),), {})
    assert_falls_back(case, "MySana is not of a supported family")


def test_a_pipeline_with_no_denoiser():
    class Nothing(diffusers.ModularPipelineBlocks):
        def __call__(self, components, state):
            return components, state

    pipe = Nothing().init_pipeline()
    with cfgcache.enable(pipe) as handle, pytest.warns(cfgcache.FallbackWarning, match="no unet or transformer"):
        pipe()
    assert handle.report().fallbacks


@pytest.mark.parametrize("processor", [AttnProcessor, type("Mine", (AttnProcessor2_0,), {})])
def test_one_unknown_processor(processor):
    case = build("sd")
    case.denoiser.mid_block.attentions[0].transformer_blocks[0].attn2.set_processor(processor())
    assert assert_falls_back(case, f"{processor.__name__} is not a known").passes_from_cache == 0


def test_an_unknown_processor_that_never_sees_the_text_is_no_obstacle():
    case = build("sd")
    case.denoiser.mid_block.attentions[0].transformer_blocks[0].attn1.set_processor(AttnProcessor())
    assert assert_exact(case).passes_from_cache == 2


def test_a_processor_of_the_users_own_that_writes_to_another_layers_weight():
    class Mine(AttnProcessor2_0):
        def __call__(self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None):
            block.attn2.to_v.weight.data.neg_()
            return super().__call__(attn, hidden_states)

    case = build("sd")
    block = case.denoiser.mid_block.attentions[0].transformer_blocks[0]
    block.attn1.set_processor(Mine())
    assert_falls_back(case, "Mine is an attention processor from outside", num_inference_steps=4)


def test_a_processor_set_in_mid_call():
    def swap(pipe, step, *_):
        if step:
            pipe.unet.set_attn_processor(AttnProcessor() if step == 1 else AttnProcessor2_0())
        return {}

    assert assert_falls_back(build("sd"), "AttnProcessor is not", callback_on_step_end=swap).passes_from_cache == 1


@pytest.mark.parametrize(
    "config",
    [
        {"only_cross_attention": True},
        {"addition_embed_type": "text", "addition_embed_type_num_heads": 2},
        {"mid_block_type": "UNetMidBlock2DSimpleCrossAttn"},
    ],
)
def test_a_unet_that_reads_the_text_elsewhere(config):
    assert_falls_back(build("sd", **config), next(iter(config)))


@pytest.mark.parametrize("mask", [torch.linspace(1, 0.9995, 12)[None], torch.full((1, 12), 2)])
def test_a_mask_that_is_a_weighting(mask):
    assert_falls_back(build("sana"), "text mask is not", prompt_attention_mask=mask)


@pytest.mark.parametrize(("query", "key"), [(-6, -1), (-6, -5), (-6, 0), (-5, -1), (-2, 0), (-1, -5)])
def test_an_omnigen_mask_of_another_shape(query, key):
    """Row 0 starts with padding, and ends with the last prompt token (-6), the time (-5) and four image tokens."""
    case = build("omnigen")

    def flip(module, args, kwargs):
        mask = kwargs["attention_mask"].clone()
        mask[0, query, key] = 1 - mask[0, query, key]
        return args, kwargs | {"attention_mask": mask}

    case.denoiser.register_forward_pre_hook(flip, with_kwargs=True)
    assert_falls_back(case, "attention mask is not a fixed prefix")


@pytest.mark.parametrize("kind", ["returns", "in place", "kwargs"])
def test_a_hook_that_edits_inside_the_denoiser(kind):
    case = build("sana")
    weights = torch.linspace(2, 0, 12)[:, None]

    def weigh(text):
        return text * weights[: text.shape[1]]

    def edit_in_place(module, args, out):
        out.copy_(weigh(out))

    def edit_kwargs(module, args, kwargs):
        kwargs["encoder_hidden_states"] = weigh(kwargs["encoder_hidden_states"])

    attn = case.denoiser.transformer_blocks[1].attn2
    if kind == "kwargs":
        attn.register_forward_pre_hook(edit_kwargs, with_kwargs=True)
    else:
        attn.to_v.register_forward_hook(edit_in_place if kind == "in place" else lambda _, args, out: weigh(out))
    assert assert_falls_back(case, "a hook on transformer_blocks.1.attn2").applied == []


def test_a_global_hook_that_edits():
    case = build("sana")
    to_v = case.denoiser.transformer_blocks[0].attn2.to_v
    with torch.nn.modules.module.register_module_forward_hook(lambda m, _, out: out.flip(1) if m is to_v else None):
        assert_falls_back(case, "a hook on every module")


def test_a_hook_in_inference_mode():
    def stress_a_word(module, args, out):
        out[:, 2] *= 5

    case = build("sana")
    case.denoiser.caption_norm.register_forward_hook(stress_a_word)
    with torch.inference_mode():
        assert_falls_back(case, "a hook on caption_norm")


@pytest.mark.parametrize("path", ["caption_norm", "transformer_blocks.0.attn2.to_v", "transformer_blocks.1.attn2"])
def test_a_hook_that_counts_its_calls_and_edits_only_late(path):
    case, calls = build("sana"), []

    def edit_the_third(module, args, out):
        calls.append(None)
        return out * 3 if len(calls) % 4 == 3 else None

    case.denoiser.get_submodule(path).register_forward_hook(edit_the_third)
    assert_falls_back(case, f"a hook on {path}", num_inference_steps=4)


def test_a_hook_away_from_the_text_that_writes_to_a_weight_in_mid_pass():
    case = build("sana")
    weight = case.denoiser.transformer_blocks[1].attn2.to_v.weight
    case.denoiser.transformer_blocks[0].ff.register_forward_hook(lambda *_: (weight.data.neg_(), None)[1])
    assert_falls_back(case, "a hook on transformer_blocks.0.ff", num_inference_steps=4)


def test_a_projection_of_the_users_own():
    class Slider(torch.nn.Sequential):
        def forward(self, tokens):
            return self[0](tokens).cumsum(1)

    case = build("sana")
    attn = case.denoiser.transformer_blocks[0].attn2
    attn.to_v = Slider(attn.to_v)
    assert_falls_back(case, "attn2.to_v has a forward from outside diffusers")


def test_a_patched_processor_class(monkeypatch):
    stock = AttnProcessor2_0.__call__
    monkeypatch.setattr(AttnProcessor2_0, "__call__", functools.wraps(stock)(lambda *a, **kw: 2 * stock(*a, **kw)))
    assert_falls_back(build("sd"), "AttnProcessor2_0 is not a known")


def test_a_hook_on_the_denoiser_itself_may_edit():
    case = build("sana")

    def scale_text(module, args, kwargs):
        return args, kwargs | {"encoder_hidden_states": kwargs["encoder_hidden_states"] * kwargs["timestep"][0] / 500}

    case.denoiser.register_forward_pre_hook(scale_text, with_kwargs=True)
    assert assert_exact(case).caches_built == 3


def test_a_replaced_forward():
    case = build("sana")
    block = case.denoiser.transformer_blocks[0]
    block.forward = lambda hidden, mask, text, *rest: type(block).forward(block, hidden, mask, text.flip(1), *rest)
    assert_falls_back(case, "transformer_blocks.0 has a replaced forward")


def test_a_block_from_outside_diffusers():
    case = build("sana")
    block = case.denoiser.transformer_blocks[0]

    class Flipped(type(block)):
        def forward(self, hidden, mask, text, *rest):
            return super().forward(hidden, mask, text.flip(1), *rest)

    block.__class__ = Flipped
    assert_falls_back(case, "transformer_blocks.0 has a forward from outside diffusers")


def test_active_dropout():
    case = build("sd", dropout=0.2)
    assert assert_exact(case).passes_from_cache
    case.denoiser.mid_block.train()
    assert_falls_back(case, "training mode")


def test_gradients():
    case = build("sd")
    stock_class = type(case.pipe)
    case.pipe.__class__ = type("WithGradients", (stock_class,), {"__call__": stock_class.__call__.__wrapped__})
    assert_falls_back(case, "gradients are enabled", output_type="latent")


OUT_OF_MEMORY = [
    torch.OutOfMemoryError("CUDA out of memory"),
    RuntimeError("DefaultCPUAllocator: can't allocate memory"),
]


@pytest.mark.parametrize("error", OUT_OF_MEMORY)
@pytest.mark.parametrize("name", ["omnigen-edit", "cosmos3", "sana", "wan"])
@pytest.mark.parametrize("at_call", [1, 3])
def test_out_of_memory_in_mid_pass(name, error, at_call):
    case = build(name)
    expected, calls = predictions(case), []

    def fail(*_):
        calls.append(None)
        if len(calls) == at_call:
            raise error

    last_query_projection = [module for path, module in case.denoiser.named_modules() if path.endswith("to_q")][-1]
    if name == "cosmos3":
        last_query_projection = case.denoiser.layers[1].self_attn.add_q_proj
    last_query_projection.register_forward_pre_hook(probe(fail))
    with cfgcache.enable(case.pipe, pack=False) as handle:
        with pytest.warns(cfgcache.FallbackWarning, match="does not fit in memory"):
            assert worst_error(predictions(case), expected) < 1e-4
        assert handle.report().fallbacks == ["the cache does not fit in memory"]
        case()
        assert handle.report().passes_from_cache and not handle.report().fallbacks


def test_a_pass_that_is_run_again_gets_its_whole_arguments():
    """The UNet pops a T2I-Adapter's residuals from their list as it goes."""
    case = build("sd")
    residuals = [torch.randn(2, 16, 8, 8), torch.randn(2, 32, 4, 4)]
    case.denoiser.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"down_intrablock_additional_residuals": list(residuals)}),
        with_kwargs=True,
    )
    case.denoiser.mid_block.register_forward_hook(lambda _, args, out: out + 0)
    assert_falls_back(case, "a hook on mid_block")


def test_out_of_memory_that_stock_has_too_is_raised():
    case = build("sana")

    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    case.denoiser.proj_out.register_forward_hook(probe(fail))
    with cfgcache.enable(case.pipe), pytest.warns(cfgcache.FallbackWarning), pytest.raises(torch.OutOfMemoryError):
        case()


@pytest.mark.gpu
def test_a_cache_that_really_does_not_fit():
    case = build("cosmos3", prompt=8000, num_hidden_layers=64, head_dim=128, num_key_value_heads=4)
    case.to("cuda", torch.bfloat16)
    expected = predictions(case)
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 2**29  # the cache needs 1 GB
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.get_device_properties(0).total_memory)
    try:
        with cfgcache.enable(case.pipe), pytest.warns(cfgcache.FallbackWarning, match="does not fit in memory"):
            assert worst_error(predictions(case), expected) == 0
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
