"""diffusers changes every few weeks. No change may give a wrong result that is reported as exact."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import diffusers
import pytest
import torch
from diffusers.models.transformers import transformer_ltx, transformer_lumina2, transformer_qwenimage

import cfgcache
from cfgcache.integrations.diffusers.model import sources
from tests.fixtures.counting import count_flops
from tests.fixtures.harness import (
    CASES,
    ONE_PER_FAMILY,
    assert_exact,
    assert_falls_back,
    build,
    make_untested,
    predictions,
    rewritten,
    worst_error,
)

QUICK = [*ONE_PER_FAMILY, "flux", "krea2"]


def rewrite(monkeypatch, kind, method, change):
    monkeypatch.setattr(kind, method, rewritten(kind, method, change))


@pytest.mark.parametrize("name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in CASES])
def test_an_untested_release_that_computes_the_same_keeps_the_saving(name, monkeypatch):
    case = build(name)
    tested = assert_exact(case, pack="auto")
    make_untested(case, monkeypatch)
    report = assert_exact(case, pack="auto")
    assert report.applied == tested.applied and "checked itself" in str(report) and not tested.notes


def test_only_changed_source_is_checked_and_only_once(monkeypatch):
    case = build("ltx")
    with cfgcache.enable(case.pipe, strict=True):
        tested = count_flops(case)
        monkeypatch.setattr(diffusers, "__version__", "0.43.1")
        assert count_flops(case) == tested
        make_untested(case, monkeypatch)
        assert count_flops(case) > tested == count_flops(case)


@pytest.mark.parametrize(
    ("name", "options", "extra_passes"),
    [("qwen-image", {"budget": 0.6}, 2), ("flux", {}, 2), ("ltx", {}, 2), ("ltx", {"kv_bits": 8}, 3)],
)
def test_the_self_check_is_counted_in_the_work(name, options, extra_passes, monkeypatch):
    case, call = build(name), {"num_inference_steps": 20, "output_type": "latent"}
    stock = count_flops(lambda: case(**call))
    make_untested(case, monkeypatch)
    with cfgcache.enable(case.pipe, **options) as handle:
        first_flops, first = count_flops(lambda: case(**call)), handle.report()
        later_flops, later = count_flops(lambda: case(**call)), handle.report()
    assert first.work - later.work == pytest.approx(extra_passes / (first.passes + first.passes_predicted))
    assert first.work - later.work == pytest.approx((first_flops - later_flops) / stock, abs=0.03)


@pytest.mark.parametrize("factor", [1.13, 1.02])
def test_a_processor_whose_body_has_changed(factor, monkeypatch):
    rewrite(
        monkeypatch, transformer_ltx.LTXVideoAttnProcessor, "__call__", lambda stock, *a, **k: stock(*a, **k) * factor
    )
    assert assert_falls_back(build("ltx"), "does not reproduce this LTXVideoTransformer3DModel").applied == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_changed_processor_in_a_compiled_model(dtype, monkeypatch):
    rewrite(
        monkeypatch, transformer_ltx.LTXVideoAttnProcessor, "__call__", lambda stock, *a, **k: stock(*a, **k) * 1.04
    )
    case = build("ltx").to("cpu", dtype)
    case.denoiser.compile_repeated_blocks(backend="eager")
    with cfgcache.enable(case.pipe, strict=True), pytest.raises(cfgcache.FallbackError, match="does not reproduce"):
        case()


@pytest.mark.parametrize("pack", [False, "auto"])
@pytest.mark.filterwarnings("ignore::cfgcache.FallbackWarning")
def test_an_image_stage_that_has_come_to_read_the_prompt(pack, monkeypatch):
    def forward(stock, self, hidden_states, timestep, encoder_hidden_states):
        time, caption = stock(self, hidden_states, timestep, encoder_hidden_states)
        return time + caption[:, 0, : time.shape[1]], caption

    rewrite(monkeypatch, transformer_lumina2.Lumina2CombinedTimestepCaptionEmbedding, "forward", forward)
    case = build("lumina2")
    expected = predictions(case, num_inference_steps=5)
    with cfgcache.enable(case.pipe, pack=pack) as handle:
        assert worst_error(predictions(case, num_inference_steps=5), expected) < 1e-4
    assert "does not reproduce" in str(handle.report())


def test_text_keys_that_have_come_to_depend_on_the_latents(monkeypatch):
    def forward(stock, self, hidden_states, encoder_hidden_states, **kwargs):
        return stock(self, hidden_states, encoder_hidden_states * hidden_states.abs().mean() * 4, **kwargs)

    rewrite(monkeypatch, transformer_ltx.LTXVideoTransformerBlock, "forward", forward)
    assert_falls_back(build("ltx"), "does not reproduce")


@pytest.mark.parametrize(("name", "block"), [("sd", "mid_block.attentions.0"), ("sana", "")])
def test_a_processor_argument_that_is_not_understood(name, block, monkeypatch):
    case = build(name)
    attn = case.denoiser.get_submodule(block).transformer_blocks[0].attn2

    def forward(stock, self, *args, **kwargs):
        if self is attn:
            batch, keys, _ = kwargs["encoder_hidden_states"].shape
            kwargs["attention_mask"] = torch.linspace(0, -9, keys).expand(batch, 1, keys)
        return stock(self, *args, **kwargs)

    rewrite(monkeypatch, type(attn), "forward", forward)
    assert_falls_back(case, "is given attention_mask")


@pytest.mark.parametrize(
    ("keywords", "reason"),
    [
        (lambda tokens: {"is_causal": True, "attn_mask": None}, "is given is_causal"),
        (lambda tokens: {"attn_mask": torch.ones(1, 1, tokens, tokens, dtype=torch.bool).tril()}, "hides more than"),
    ],
)
def test_joint_attention_with_a_mask_of_its_own(keywords, reason, monkeypatch):
    dispatch = transformer_qwenimage.dispatch_attention_fn

    def attend(query, *args, **kwargs):
        return dispatch(query, *args, **kwargs | keywords(query.shape[1]))

    monkeypatch.setattr(transformer_qwenimage, "dispatch_attention_fn", attend)
    case = build("qwen-image-padded")
    assert assert_falls_back(case, reason, true_cfg_scale=1.0).applied == []


def test_a_missing_name_costs_only_its_family(monkeypatch):
    case = build("ideogram4")
    monkeypatch.setattr("cfgcache.integrations.diffusers.internals.sys", type("Sys", (), {"modules": {}}))
    monkeypatch.setattr("cfgcache.integrations.diffusers.internals.chosen_backend", lambda _: None)
    assert_falls_back(case, "OUTPUT_IMAGE_INDICATOR")
    assert_exact(build("sana"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("missing", "program"),
    [
        (
            "diffusers",
            "import transformers as t\n"
            "config = t.LlamaConfig(vocab_size=9, hidden_size=8, num_hidden_layers=1, num_attention_heads=1)\n"
            "handle = cfgcache.enable(model := t.LlamaForCausalLM(config).eval(), strict=True)\n"
            "model.generate(torch.tensor([[3, 4]]), guidance_scale=2.0, max_new_tokens=2)",
        ),
        (
            "diffusers.models.transformers.transformer_krea2",
            "from tests.fixtures.pipelines import sana\n"
            "handle = cfgcache.enable((case := sana()).pipe, strict=True)\n"
            "case()",
        ),
    ],
    ids=["diffusers", "one of its models"],
)
@pytest.mark.exhaustive
def test_the_rest_works_without(missing, program):
    # diffusers imports all its models together, so one of them can go missing only afterwards.
    first = "import diffusers.models.transformers; " * (missing != "diffusers")
    lines = f"import sys, torch; {first}sys.modules[{missing!r}] = None; import cfgcache", program
    subprocess.run([sys.executable, "-c", "\n".join([*lines, "assert handle.report().applied"])], check=True)


@pytest.mark.parametrize(("edited", "is_tested"), [("# a new comment", True), ("attn.to_v(", False)])
def test_a_release_is_judged_by_the_source_that_runs(edited, is_tested, tmp_path, monkeypatch):
    kinds = transformer_ltx.LTXVideoAttnProcessor, transformer_ltx.LTXAttention
    listed = {sources.source_key(kind, sources.entry_of(kind)) for kind in kinds}
    monkeypatch.setattr(sources, "tested_keys", lambda: listed)
    text = Path(transformer_ltx.__file__).read_text()
    (file := tmp_path / "ltx.py").write_text(
        f"{edited}\n{text}" if is_tested else text.replace(edited, f"2 * {edited}")
    )
    spec = importlib.util.spec_from_file_location(transformer_ltx.__name__, file)
    monkeypatch.setitem(sys.modules, spec.name, module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    assert sources.is_tested(module.LTXVideoAttnProcessor) == is_tested and sources.is_tested(module.LTXAttention)
