"""Whatever a user does between calls, a pipeline with the prompt cache gives what its stock twin does."""

import pytest
import torch
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

import cfgcache
from tests.fixtures import prompted
from tests.fixtures.harness import predictions, worst_error

pytestmark = pytest.mark.filterwarnings("ignore:(All adapters are already|Already unmerged|Adapter cannot be set)")

SEEDS = st.integers(0, 3)
SMALL = {"block_out_channels": (16,), "layers_per_block": 1, "mid_block_type": None}
SMALL |= {"down_block_types": ("CrossAttnDownBlock2D",), "up_block_types": ("UpBlock2D",)}


class ChangingPipeline(RuleBasedStateMachine):
    """Each action is followed by a call, on prompts that the cache has most likely seen."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.case = prompted.img2img_of(prompted.stable_diffusion(**SMALL))
        self.pipe, self.call = self.case.pipe, {"prompt": "w1 <new> w3", "num_inference_steps": 3, "strength": 0.7}
        self.pipe.tokenizer.model_max_length = 8
        self.handle = cfgcache.enable(self.pipe, prompt_cache="1MB", strict=True)
        self.has_lora = self.is_fused = False
        self.check()

    def check(self):
        """Returns stock's predictions."""
        call = self.call | {"output_type": "latent"}
        expected = predictions(prompted.stock_twin(self.case), **call)
        for _ in range(2):
            assert worst_error(predictions(self.case, **call), expected) < 1e-4
        report = self.handle.report()
        assert report.prompt_cache_hits and not report.prompt_cache_misses, report
        return expected

    def weights(self, seed):
        text = prompted.lora(self.pipe.text_encoder, "text_encoder", seed, ("q_proj", "v_proj"))
        return text | prompted.lora(self.pipe.unet, "unet", seed, ("attn2.to_k", "attn2.to_v"))

    def with_lora(self):
        if not self.has_lora:
            self.pipe.load_lora_weights(self.weights(0), adapter_name="style")
            self.has_lora = True
            self.check()
        return self.pipe

    @rule(prompt=st.sampled_from(["w1 <new> w3", "w5", ["w5", "w1 <new> w3"]]))
    def change_the_prompt(self, prompt):
        self.call |= {"prompt": prompt, "negative_prompt": "w4" if isinstance(prompt, str) else ["w4", "w5"]}
        self.check()

    @rule(skip=st.sampled_from([1, None]))
    def clip_skip(self, skip):
        self.call["clip_skip"] = skip
        self.check()

    @rule(seed=st.integers(1, 3))
    def reload_a_lora(self, seed):
        self.with_lora().unload_lora_weights()
        self.is_fused = False
        self.pipe.load_lora_weights(self.weights(seed), adapter_name="style")
        self.check()

    @rule(seed=st.integers(1, 3))
    def hot_swap_a_lora(self, seed):
        self.with_lora().unfuse_lora()
        self.is_fused = False
        weights = prompted.lora(self.pipe.unet, "unet", seed, ("attn2.to_k", "attn2.to_v"))
        self.pipe.load_lora_weights(weights, adapter_name="style", hotswap=True)
        self.check()

    @rule(scale=st.sampled_from([0.3, 0.7]))
    def scale_a_lora_in_the_call(self, scale):
        self.with_lora()
        self.call["cross_attention_kwargs"] = {"scale": scale}
        self.check()

    @rule(scale=st.sampled_from([0.5, 1.5]))
    def set_adapters(self, scale):
        self.with_lora().set_adapters("style", scale)
        self.check()

    @rule(on=st.booleans())
    def switch_a_lora(self, on):
        self.with_lora().enable_lora() if on else self.with_lora().disable_lora()
        self.check()

    @rule(scale=st.sampled_from([0.4, 1.0]))
    def fuse_or_unfuse(self, scale):
        self.with_lora().unfuse_lora() if self.is_fused else self.with_lora().fuse_lora(lora_scale=scale)
        self.is_fused = not self.is_fused
        self.check()

    @rule(seed=SEEDS)
    def textual_inversion(self, seed):
        vector = torch.randn(24, generator=torch.Generator().manual_seed(seed))
        if "<new>" in self.pipe.tokenizer.get_vocab():
            table = self.pipe.text_encoder.get_input_embeddings().weight
            table.data[self.pipe.tokenizer.convert_tokens_to_ids("<new>")] = vector
        else:
            self.pipe.load_textual_inversion({"<new>": vector})
        self.check()

    @rule(dtype=st.sampled_from([torch.float64, torch.float32]))
    def cast(self, dtype):
        self.case.to("cpu", dtype)
        self.check()

    @rule(part=st.sampled_from(["text_encoder", "unet", "vae"]), through_data=st.booleans())
    def edit_one_weight(self, part, through_data=True):
        ending = {"text_encoder": "mlp.fc2", "unet": "attn2.to_v", "vae": "encoder.conv_out"}[part]
        weight = next(each for name, each in getattr(self.pipe, part).named_modules() if name.endswith(ending)).weight
        with torch.no_grad():
            (weight.data if through_data else weight)[1, 2] += 1
        self.check()

    @rule(seed=SEEDS)
    def replace_the_text_encoder(self, seed):
        self.with_lora().unload_lora_weights()
        self.has_lora = self.is_fused = False
        torch.manual_seed(seed + 1)
        self.pipe.text_encoder = prompted.clip().to(self.pipe.unet.dtype)
        self.check()

    @rule(eps=st.sampled_from([0.5, 1e-5]))
    def change_a_setting(self, eps):
        next(each for each in self.pipe.text_encoder.modules() if isinstance(each, torch.nn.LayerNorm)).eps = eps
        self.check()

    @rule()
    def edit_what_encode_prompt_returns(self):
        with self.handle.run(), torch.no_grad():
            prompt, negative = self.call["prompt"], self.call.get("negative_prompt")
            for tensor in self.pipe.encode_prompt(prompt, "cpu", 1, True, negative):
                tensor.zero_()
        self.check()


ACTIONS = {
    "clip_skip": 1,
    "reload_a_lora": 1,
    "hot_swap_a_lora": 1,
    "scale_a_lora_in_the_call": 0.3,
    "set_adapters": 0.5,
    "switch_a_lora": False,
    "fuse_or_unfuse": 0.4,
    "textual_inversion": 1,
    "edit_one_weight": "text_encoder",
    "replace_the_text_encoder": 0,
    "change_a_setting": 0.5,
}


@pytest.mark.parametrize(("action", "value"), [*ACTIONS.items(), *(("edit_one_weight", x) for x in ("unet", "vae"))])
def test_each_action_changes_the_result_and_the_cache_follows(action, value):
    machine = ChangingPipeline()
    machine.with_lora()
    machine.textual_inversion(0)
    before = machine.check()
    getattr(machine, action)(value)
    assert worst_error(machine.check(), before) > 2e-4


@pytest.mark.slow
def test_any_sequence_of_actions():
    run_state_machine_as_test(
        ChangingPipeline, settings=settings(max_examples=4, stateful_step_count=10, phases=[Phase.generate])
    )
