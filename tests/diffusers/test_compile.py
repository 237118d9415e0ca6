"""A compiled denoiser keeps its savings, with no graph break and a bounded number of graphs."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from peft import LoraConfig, get_peft_model

import cfgcache
from cfgcache.integrations.diffusers import offload_modulation
from cfgcache.integrations.diffusers.plans.plan import AttentionPlan
from tests.fixtures import internals
from tests.fixtures.counting import probe
from tests.fixtures.harness import assert_exact, assert_falls_back, build, predictions, worst_error
from tests.fixtures.pipelines import Case, embeddings
from tests.fixtures.probes import STEPS, Poisoning, budgeted
from tests.fixtures.weights import enlarged, loads, offload

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(case, how, **options):
    """Returns the graphs, as they are built."""
    graphs, model = [], case.denoiser
    options = {"backend": lambda graph, _: graphs.append(graph) or graph, "fullgraph": True} | options
    if how == "wrapped":
        setattr(case.pipe, "unet" if hasattr(case.pipe, "unet") else "transformer", torch.compile(model, **options))
    elif how == "in place":
        model.compile(**options)
    elif how == "forward":
        model.forward = torch.compile(model.forward, **options)
    elif how == "blocks":
        model.compile_repeated_blocks(**options)
    else:
        for layer in model.layers:
            layer.compile(**options)
    return graphs


def check(case, expected, **changes):
    assert worst_error(predictions(case, **changes), expected) < 1e-4


@pytest.mark.parametrize("how", ["wrapped", "in place", "forward", "blocks"])
def test_one_graph_serves_every_block_step_and_prompt(how):
    case = build("ltx")
    slots, width = case.inputs["prompt_embeds"].shape[1:]
    prompts = [embeddings((n,), (m,), slots, width, masked=True) for n, m in ((5, 1), (9, 4), (1, 1), (slots, 2))]
    expected = [predictions(case, **prompt) for prompt in prompts]
    with cfgcache.enable(case.pipe, strict=True) as handle:
        graphs = compiled(case, how, dynamic=False)
        for prompt, stock in zip(prompts, expected, strict=True):
            check(case, stock, **prompt)
            assert handle.report().passes_from_cache == 2
    assert len(graphs) == 1


@pytest.mark.parametrize(
    ("name", "how", "most"),
    [
        ("sd", "blocks", 2),
        ("sana", "in place", 1),
        ("wan", "blocks", 1),
        ("wan-image", "blocks", 1),
        ("omnigen-edit", "layers", 2),  # with the prefix, and without
        ("cosmos3", "layers", 5),  # with one prompt, with any and without; its first layer takes views
    ],
)
def test_a_family_compiled_before_it_is_enabled(name, how, most):
    case = build(name)
    expected, graphs = predictions(case), compiled(case, how)
    with cfgcache.enable(case.pipe, strict=True, pack=False) as handle:
        check(case, expected)
        assert handle.report().passes_from_cache == 2 * handle.report().caches_built
        built = len(graphs)
        case(num_inference_steps=5)
    assert 0 < len(graphs) == built <= most and all("planned_attention" in graph.code for graph in graphs)


def ten_prompts(name, slots=24):
    """Inputs of ten lengths, padded as the pipeline's own encoder would leave them."""
    lengths = (3, 5, 6, 8, 9, 11, 13, 14, 17, slots)
    if name == "ideogram4":
        return [build(name, prompt=(length,), slots=slots).inputs for length in lengths]
    padding = {} if name == "qwen-image" else {"slots": slots}
    return [build(name, prompt=(length,), negative=(4,), **padding).inputs for length in lengths]


@pytest.mark.parametrize(
    ("name", "how", "options", "savings"),
    [
        ("qwen-image", "blocks", {"tables": True}, {"guidance run in one pass", "timestep layers run ahead"}),
        pytest.param(
            "qwen-image",
            "in place",
            {"tables": True},
            {"guidance run in one pass", "timestep layers run ahead"},
            marks=pytest.mark.exhaustive,
        ),
        pytest.param(
            "flux",
            "blocks",
            {"tables": True},
            {"guidance run in one pass", "timestep layers run ahead"},
            marks=pytest.mark.exhaustive,
        ),
        ("flux", "wrapped", {"tables": True}, {"guidance run in one pass", "timestep layers run ahead"}),
        pytest.param(
            "krea2",
            "blocks",
            {},
            {"guidance run in one pass", "padding dropped", "prompt-only layers run once"},
            marks=pytest.mark.exhaustive,
        ),
        ("krea2", "forward", {}, {"guidance run in one pass", "padding dropped", "prompt-only layers run once"}),
        ("ideogram4", "blocks", {}, {"padding dropped", "prompt-only layers run once"}),
        pytest.param(
            "ideogram4",
            "in place",
            {},
            {"padding dropped", "prompt-only layers run once"},
            marks=pytest.mark.exhaustive,
        ),
    ],
)
def test_ten_prompts_add_at_most_two_graphs(name, how, options, savings):
    prompts, case = ten_prompts(name), build(name, num_layers=1)
    eager = [predictions(case, **prompt) for prompt in prompts]
    graphs = compiled(case, how)
    for prompt in prompts[:3]:  # by then stock's graphs take any length
        case(**prompt)
    stock = len(graphs)
    if how != "blocks":  # otherwise ours must tell itself from the graphs that are there
        torch.compiler.reset()
    with cfgcache.enable(case.pipe, strict=True, **options) as handle:
        for prompt, expected in zip(prompts, eager, strict=True):
            check(case, expected, **prompt)
            assert prompt is prompts[-1] or (savings <= set(handle.report().applied) and not handle.report().fallbacks)
        built = len(graphs)
        case(**prompts[0], num_inference_steps=7)
    assert 0 < built - stock <= stock + 2 and len(graphs) == built


@pytest.mark.parametrize(
    ("name", "how", "saving"),
    [
        ("auraflow", "in place", "repeated prompt tokens computed once"),
        ("sd", "in place", "image-only layers shared"),
        pytest.param("z-image", "blocks", "image-only layers shared", marks=pytest.mark.exhaustive),
        pytest.param("hunyuan-video", "blocks", "padding dropped", marks=pytest.mark.exhaustive),
        pytest.param("wan", "in place", "guidance run in one pass", marks=pytest.mark.exhaustive),
    ],
)
def test_other_savings_survive_compiling(name, how, saving):
    case = build(name)
    expected, graphs = predictions(case), compiled(case, how)
    with cfgcache.enable(case.pipe, strict=True) as handle:
        check(case, expected)
        built = len(graphs)
        case(num_inference_steps=5)
    assert saving in handle.report().applied and len(graphs) == built > 0


@pytest.mark.parametrize("way", ["block", pytest.param("sequential", marks=pytest.mark.exhaustive)])
def test_compiled_blocks_go_block_by_block_under_offload(way):
    case = enlarged(build("qwen-image"))
    expected, graphs = predictions(case), compiled(offload(case, way), "blocks", fullgraph=False)
    with cfgcache.enable(case.pipe, strict=True) as handle:
        with loads(case.denoiser) as counts:
            check(case, expected)
        assert set(counts.values()) == {1, 4}
        case()
        built = len(graphs)
        case(num_inference_steps=5)
    assert handle.report().passes_packed == 4 and len(graphs) == built


@pytest.mark.parametrize("tables", [True, False])
def test_modulation_on_the_host_breaks_no_graph(tables):
    case = build("qwen-image", num_layers=1)
    expected = predictions(case)
    offload_modulation(case.pipe, "cpu")
    graphs = compiled(case, "blocks")
    with cfgcache.enable(case.pipe, tables=tables, pack=False):
        check(case, expected)
    assert bool(graphs) == tables


def test_our_graphs_do_not_hit_a_limit_that_stocks_would_not():
    case = build("qwen-image")
    expected = {height: predictions(case, height=height) for height in (64, 96)}
    graphs, limit = compiled(case, "blocks"), internals.recompile_limit()
    with cfgcache.enable(case.pipe, strict=True):
        for height, stock in expected.items():
            check(case, stock, height=height)
    assert len(graphs) > limit == internals.recompile_limit()


@pytest.mark.exhaustive
@pytest.mark.parametrize("how", ["blocks", "in place"])
@pytest.mark.parametrize("name", ["qwen-image-padded", "flux", "krea2", "ideogram4"])
def test_with_inductor(name, how, device):
    case = build(name, num_layers=1).to(device, torch.float32)
    expected = predictions(case)
    compiled(case, how, backend="inductor")
    with cfgcache.enable(case.pipe, strict=True, tables=True) as handle:
        check(case, expected)
    assert handle.report().applied and not handle.report().fallbacks


def test_through_autograds_tracing_and_under_autocast():
    case = build("ltx")
    exact = predictions(case)
    with torch.autocast("cpu", torch.bfloat16):
        stock = predictions(case, output_type="latent")
        compiled(case, "blocks", backend="aot_eager")
        with cfgcache.enable(case.pipe, strict=True):
            ours = predictions(case, output_type="latent")
    assert worst_error(ours, exact) < 1.5 * worst_error(stock, exact)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_with_inductor_on_a_gpu(mode):
    case = build("ltx").to("cuda", torch.float32)
    prompts = [{"prompt_embeds": torch.randn_like(case.inputs["prompt_embeds"])} for _ in range(3)]
    expected = [predictions(case, **prompt) for prompt in prompts]
    case.denoiser.compile(mode=mode, fullgraph=True)
    with cfgcache.enable(case.pipe, strict=True):
        for prompt, stock in zip(prompts, expected, strict=True):
            check(case, stock, **prompt)


def test_a_thread_that_is_not_enabled_gets_stocks_graph():
    case = build("ltx")
    other = Case(type(case.pipe)(**case.pipe.components | {"scheduler": build("ltx").pipe.scheduler}), case.inputs)
    expected, graphs, results = other(), compiled(case, "blocks"), []

    def in_mid_pass(*_):
        if not results:
            results.append(None)
            with ThreadPoolExecutor(1) as pool:
                results.append(pool.submit(other).result())

    case.denoiser.proj_out.register_forward_hook(probe(in_mid_pass))
    with cfgcache.enable(case.pipe, strict=True):
        assert abs(case() - expected).max() < 1e-5 and abs(results[1] - expected).max() < 1e-5
    assert ["planned_attention" in graph.code for graph in graphs] == [True, False]


@pytest.mark.parametrize("how", ["blocks", "in place"])
def test_a_lora_scale(how):
    case, scale = build("ltx"), {"attention_kwargs": {"scale": 0.3}}
    case.denoiser.add_adapter(LoraConfig(r=4, target_modules=["to_q", "to_v"], init_lora_weights=False))
    compiled(case, how, fullgraph=False)
    if how == "blocks":
        assert assert_exact(case, **scale).passes_from_cache == 2
    else:
        assert_falls_back(case, "given a LoRA scale", **scale)


def test_a_graph_that_goes_past_cfgcache_is_noticed(monkeypatch):
    case = build("ltx")
    compiled(case, "blocks")
    monkeypatch.setattr(AttentionPlan, "outputs", 0)
    assert_falls_back(case, "does not call cfgcache's attention")


@pytest.mark.parametrize(
    "name", [*(pytest.param(x, marks=pytest.mark.exhaustive) for x in ("flux", "qwen-image")), "qwen-image-padded"]
)
def test_a_budget_on_a_compiled_joint_model_is_no_cause_for_a_warning(name):
    case = build(name)
    expected = budgeted(case)[0]
    compiled(case, "blocks")
    with cfgcache.enable(case.pipe, budget=0.5, strict=True) as handle:
        check(case, expected, num_inference_steps=STEPS)
    assert handle.report().spent == 0.5


@pytest.mark.parametrize("compile_it", [False, True])
def test_unguided_flux_has_nothing_to_save_and_is_pointed_to_the_budget(compile_it):
    case = build("flux", true_cfg_scale=1.0)
    if compile_it:
        compiled(case, "blocks")
    with cfgcache.enable(case.pipe, strict=True) as handle:
        case(num_inference_steps=20)
    assert not handle.report().fallbacks and "budget=0.5" in str(handle.report())


@pytest.mark.parametrize("wrapper", ["torch.compile", "peft"])
def test_a_wrapped_denoiser_spends_what_a_bare_one_does(wrapper):
    case = build("omnigen-edit", num_layers=1)
    expected, bare = budgeted(case, 0.7, "guidance")
    if wrapper == "peft":
        case.pipe.transformer = get_peft_model(case.denoiser, LoraConfig(target_modules=["to_k"])).eval()
    else:
        compiled(case, "wrapped", fullgraph=False)
    got, report = budgeted(case, 0.7, "guidance")
    assert worst_error(got, expected) < 1e-4 and report.spent == bare.spent <= 0.7


@pytest.mark.filterwarnings("ignore::cfgcache.FallbackWarning")
@pytest.mark.parametrize("predict", ["all", "guidance"])
@pytest.mark.parametrize("name", ["sana", "wan"])
def test_no_output_is_read_after_the_next_forward(name, predict):
    case = build(name, num_layers=1)
    if name == "wan":  # stock keeps the first branch's output through the second
        case.denoiser.register_forward_hook(lambda module, args, output: (output[0].clone(),))
    expected, bare = budgeted(case, 0.75, predict)
    case.denoiser.forward = torch.compile(case.denoiser.forward, backend=Poisoning(), fullgraph=True)
    got, report = budgeted(case, 0.75, predict)
    assert worst_error(got, expected) < 1e-4 and report.spent == bare.spent < 0.8


def test_a_hook_that_compiling_would_hide():
    case = build("ltx")
    case.denoiser.register_forward_pre_hook(lambda *_: None)
    compiled(case, "in place")
    assert_falls_back(case, "a hook on the denoiser must see")
