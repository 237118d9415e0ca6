import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import accelerate
import pytest
import torch
from diffusers.hooks import apply_group_offloading

import cfgcache
from cfgcache.cache.prompts import PromptCache
from cfgcache.integrations.common import changes
from cfgcache.integrations.diffusers import demo
from tests.fixtures import prompted
from tests.fixtures.counting import LiveBytes, count_flops
from tests.fixtures.harness import build, predictions, rewritten, worst_error
from tests.fixtures.pipelines import Case, noise_image, words
from tests.fixtures.prompted import stock_twin
from tests.fixtures.setups import CPU

VALUES = "v_proj.weight", "attn2.to_v.weight"
WITH_ENCODERS = {
    "sd": prompted.stable_diffusion,
    "sdxl": prompted.sdxl,
    "wan": prompted.wan,
    "flux": prompted.flux,
    "qwen-image": prompted.qwen_image,
    "demo": lambda: Case(demo.load(), demo.SETTINGS | {"prompt": "a red boat", "height": 32, "width": 32}),
}


@contextmanager
def rows_through(*modules):
    """The batch size of each call of these modules, seen without a hook, which would be a reason to miss."""
    rows = []

    def forward(stock, self, x, *args, **kwargs):
        rows.extend([len(x)] * (self in modules))
        return stock(self, x, *args, **kwargs)

    (kind,) = {next(base for base in type(module).__mro__ if "forward" in vars(base)) for module in modules}
    with mock.patch.object(kind, "forward", rewritten(kind, "forward", forward)):
        yield rows


def embeddings_of(pipe):
    encoders = [part for name, part in pipe.components.items() if name.startswith("text_encoder") and part is not None]
    return [(part.encoder if "T5" in type(part).__name__ else part).get_input_embeddings() for part in encoders]


def assert_stocks(case, **changes):
    assert worst_error(predictions(case, **changes), predictions(stock_twin(case), **changes)) < 1e-4


def uses(handle):
    return handle.report().prompt_cache_hits, handle.report().prompt_cache_misses


@pytest.mark.parametrize("name", WITH_ENCODERS)
def test_a_repeated_prompt_runs_no_encoder(name, device):
    case = WITH_ENCODERS[name]().to(device, torch.float32)
    expected = predictions(copy.deepcopy(case))  # so that the models' first forward is ours
    with cfgcache.enable(case.pipe, prompt_cache="10MB", strict=True) as handle:
        with rows_through(*embeddings_of(case.pipe)) as rows:
            assert worst_error(predictions(case), expected) < 1e-4
            hits, misses = uses(handle)
            assert rows and misses and not handle.report().notes
            rows.clear()
            assert worst_error(predictions(case), expected) < 1e-4
        assert not rows and uses(handle) == (hits + misses, 0)
    assert f"{hits + misses} hits, 0 misses" in str(handle.report()) and handle.report().prompt_cache_bytes > 0


def test_it_is_off_by_default():
    case = prompted.stable_diffusion()
    with cfgcache.enable(case.pipe) as handle, rows_through(*embeddings_of(case.pipe)) as rows:
        case(), case()
    assert len(rows) == 4 and uses(handle) == (0, 0)


def test_only_the_new_prompts_of_a_batch_are_encoded_and_projected():
    case = prompted.stable_diffusion()
    batch = {"prompt": ["w5", "w1 w2 w3", "w6 w7"], "negative_prompt": ["w4"] * 3}
    expected = predictions(case, **batch)
    with cfgcache.enable(case.pipe, prompt_cache="10MB") as handle, rows_through(*embeddings_of(case.pipe)) as rows:
        case(), case(prompt="w5")
        assert rows == [1, 1, 1] and uses(handle) == (2, 2)
        assert worst_error(predictions(case, **batch), expected) < 1e-4
    assert rows == [1, 1, 1, 1] and handle.report().prompt_cache_misses == 2  # one encoding, and its K/V
    assert handle.report().condition_tokens == 12


@pytest.mark.parametrize(
    ("name", "kv_bits"),
    [
        *((name, None) for name in ("omnigen-edit", "cosmos3", "sana", "sd", "wan-image", "wan2.2")),
        ("cosmos3", 8),
        ("sana", 8),
    ],
)
def test_kv_outlive_the_call(name, kv_bits):
    case, seed = build(name), lambda: {"generator": torch.Generator().manual_seed(1)}
    with cfgcache.enable(case.pipe, kv_bits=kv_bits, prompt_cache="10MB", strict=True) as handle:
        cold = count_flops(case)
        assert count_flops(case) < cold and not handle.report().prompt_cache_misses
        got = predictions(case, **seed())
    assert handle.report().prompt_cache_hits and not handle.report().condition_tokens
    with cfgcache.enable(case.pipe, kv_bits=kv_bits):
        expected = predictions(case, **seed())
    # A prefix's first pass is stock's, unquantised, unless the cache spares it.
    assert worst_error(got, expected) < (1e-2 if kv_bits and name == "cosmos3" else 1e-4)


def test_prefixes_from_two_calls_merge_into_a_third():
    case = build("omnigen")
    with cfgcache.enable(case.pipe, prompt_cache="10MB") as handle:
        case(prompt=words(6, 1)), case(prompt=words(6, 2))
        assert_stocks(case, prompt=[words(6, 2), words(6, 1)])
        assert uses(handle) == (4, 0)
        assert_stocks(case, prompt=[words(4, 3), words(6, 1)])  # which takes the first row's positions


def test_omnigen_says_why_an_edit_misses():
    case = build("omnigen-edit")
    with cfgcache.enable(case.pipe, prompt_cache="10MB") as handle:
        for _ in range(2):
            case.pipe(**case.inputs, num_inference_steps=1)
    assert uses(handle) == (2, 3) and "torch.manual_seed" in str(handle.report())


def test_an_input_image_is_encoded_once_and_sampled_each_time():
    case = prompted.img2img_of(prompted.stable_diffusion())
    with cfgcache.enable(case.pipe, prompt_cache="10MB"), rows_through(case.pipe.vae.encoder) as rows:
        for seed, image in ((0, 0), (1, 0), (2, 1)):
            generators = [torch.Generator().manual_seed(seed) for _ in range(2)]
            got = predictions(case, generator=generators[0], image=noise_image(64, image))
            expected = predictions(stock_twin(case), generator=generators[1], image=noise_image(64, image))
            assert worst_error(got, expected) < 1e-4 and torch.equal(*(each.get_state() for each in generators))
    assert len(rows) == 3 + 2


@contextmanager
def moves(pipe):
    """Model offload, and the components that it takes to the device and back."""
    seen, names = [], {part: name for name, part in pipe.components.items() if isinstance(part, torch.nn.Module)}
    pipe.enable_model_cpu_offload(device=CPU)

    def record(way):
        def move(hook, module, *args, **kwargs):
            seen.append(f"{names[module]} {way}")
            return (args, kwargs) if way == "on" else module

        return move

    with mock.patch.multiple(accelerate.hooks.CpuOffload, pre_forward=record("on"), init_hook=record("off")):
        yield seen


def test_on_a_hit_an_offloaded_encoder_stays_on_the_host():
    case = prompted.flux()
    with moves(case.pipe) as seen, cfgcache.enable(case.pipe, prompt_cache="10MB"):
        case()
        assert "text_encoder_2 on" in seen
        seen.clear()
        case()
        assert not [move for move in seen if move.startswith("text") and move.endswith(" on")]
        seen.clear()
        case(prompt="w9", prompt_2=case.inputs["prompt"])  # the second encoder's call would have freed the first's room
        assert seen[:2] == ["text_encoder on", "text_encoder off"] and "text_encoder_2 on" not in seen


def test_a_part_of_an_offloaded_encoder_is_on_the_device_when_it_is_called():
    case = prompted.stable_diffusion()
    with moves(case.pipe) as seen, cfgcache.enable(case.pipe, prompt_cache="10MB") as handle:
        case(clip_skip=1)
        seen.clear()
        case(clip_skip=1)
    assert "text_encoder on" in seen and not handle.report().prompt_cache_misses


@pytest.mark.parametrize("on_disk", [False, True])
def test_sequentially_offloaded_weights_are_told_apart(on_disk, tmp_path):
    case = prompted.stable_diffusion()
    accelerate.cpu_offload_with_hook(case.pipe.vae, CPU)  # tells the pipeline where its models run
    with cfgcache.enable(case.pipe, prompt_cache="10MB") as handle:
        for folder in (tmp_path / "first", tmp_path / "second"):
            case.pipe.text_encoder = model = prompted.clip()
            accelerate.disk_offload(model, folder, CPU) if on_disk else accelerate.cpu_offload(model, CPU)
            assert_stocks(case)
            assert uses(handle) == (0, 4)
            case()
            assert uses(handle) == (4, 0)


def test_so_are_those_that_group_offload_keeps_on_disk(tmp_path):
    case = prompted.stable_diffusion()
    with cfgcache.enable(case.pipe, prompt_cache="10MB") as handle:
        for folder in ("first", "second"):
            case.pipe.text_encoder = model = prompted.clip()
            apply_group_offloading(model, CPU, offload_type="leaf_level", offload_to_disk_path=str(tmp_path / folder))
            assert_stocks(case)
            assert uses(handle) == (0, 4)
            case()
            assert uses(handle) == (4, 0)


def test_a_call_reads_each_models_weights_once():
    case = prompted.wan()
    reading = mock.patch.object(changes, "checksum", wraps=changes.checksum)
    with cfgcache.enable(case.pipe, prompt_cache="10MB"), reading as checksum:
        case()
    encoder, sources = ({id(weight) for weight in call.args[0]} for call in checksum.call_args_list)
    attn = case.denoiser.blocks[0].attn2
    assert encoder == set(map(id, case.pipe.text_encoder.parameters()))
    assert id(attn.to_k.weight) in sources and id(attn.to_q.weight) not in sources


def steer(model):
    state = {"on": False}
    model.get_input_embeddings().register_forward_hook(lambda _, args, output: output + state["on"] * output**2)
    return lambda: state.update(on=True)


def replace_forward(model):
    layer, state = model.get_input_embeddings(), {"power": 1}
    layer.forward = lambda ids: layer.weight[ids] ** state["power"]
    return lambda: state.update(power=2)


def subclass(model):
    class Own(torch.nn.Embedding):
        power = 1

        def forward(self, ids):
            return self.weight[ids] ** self.power

    model.get_input_embeddings().__class__ = Own
    return lambda: setattr(Own, "power", 2)


def quantise(model):
    torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear}, inplace=True)
    return lambda: None


def train(model):
    layer = next(module for module in model.modules() if hasattr(module, "dropout"))
    layer.dropout, layer.training = 0.5, True
    return lambda: None


@pytest.mark.parametrize(
    ("prepare", "reason"),
    [
        (steer, "has a hook"),
        (replace_forward, "replaced forward"),
        (subclass, "from outside"),
        (train, "random"),
        (quantise, "packed weights"),
    ],
)
def test_what_cannot_be_told_is_a_miss(prepare, reason):
    case = prompted.stable_diffusion()
    change = prepare(case.pipe.text_encoder)
    with cfgcache.enable(case.pipe, prompt_cache="10MB") as handle:
        case()
        change()
        assert_stocks(case)
    assert any("text_encoder" in note and reason in note for note in handle.report().notes)


def test_a_caller_may_edit_what_an_encoder_returns():
    case = WITH_ENCODERS["demo"]()
    ids = torch.tensor([[3, 4, 5]])
    with torch.no_grad():
        expected = case.pipe.text_encoder(ids)[0]
        with cfgcache.enable(case.pipe, prompt_cache="10MB") as handle, handle.run():
            for _ in range(3):
                got = case.pipe.text_encoder(ids)[0]
                assert torch.equal(got, expected)
                got.zero_()
    assert uses(handle) == (2, 1)


@pytest.mark.slow
def test_the_cap_holds_with_threads_over_1000_prompts():
    pipe, held, cap = prompted.stable_diffusion().pipe, [], 20_000
    pipe.text_encoder = prompted.clip(num_hidden_layers=0)
    ids = [torch.tensor([[3 + index % 90, 3 + index // 90, 2]]) for index in range(1000)]

    @torch.no_grad()
    def encode(index):
        with handle.run():
            pipe.text_encoder(ids[0])
            return pipe.text_encoder(ids[index])[0]

    pipe.unet = pipe.vae = None
    handle = cfgcache.enable(pipe, prompt_cache=cap, on_report=held.append)
    with ThreadPoolExecutor(4) as pool, pytest.warns(cfgcache.FallbackWarning, match="no unet"):
        got = torch.cat(list(pool.map(encode, range(1000))))
    torch.testing.assert_close(got, pipe.text_encoder(torch.cat(ids))[0])
    assert cap / 2 < max(report.prompt_cache_bytes for report in held) <= cap
    assert sum(report.prompt_cache_hits for report in held) > 990  # the one that is in use is never the one to go


def test_the_bytes_are_those_held_and_clear_and_disable_free_them():
    case = prompted.img2img_of(prompted.stable_diffusion())
    case(), gc.collect()
    handle = cfgcache.enable(case.pipe, prompt_cache="10MB")
    with LiveBytes() as live:
        stock_twin(case)()
        before = live.now
        for free in (handle.clear, handle.disable):
            case()
            assert 0 < live.now - before <= handle.report().prompt_cache_bytes < 1.2 * (live.now - before)
            assert uses(handle)[0] == 0
            free()
            assert live.now == before


def test_the_cache_keeps_no_model_alive():
    case = prompted.stable_diffusion()
    handle, encoder = cfgcache.enable(case.pipe, prompt_cache="10MB"), weakref.ref(case.pipe.text_encoder)
    case()
    case.pipe.text_encoder = None
    gc.collect()
    assert encoder() is None and handle.report().prompt_cache_bytes


def test_what_is_too_large_is_not_kept_and_evicts_nothing():
    case = build("omnigen-edit")
    with cfgcache.enable(case.pipe, prompt_cache=4000) as handle:
        case(), case()
    assert uses(handle) == (2, 3) and "prompt_cache is 4,000" in str(handle.report())


@pytest.mark.parametrize("part", ["text_encoder.final_layer_norm", "unet.conv_norm_out", "vae.decoder.conv_norm_out"])
def test_running_out_of_memory_empties_the_cache_first(part):
    case = prompted.stable_diffusion()
    name, _, path = part.partition(".")
    module = next(each for key, each in getattr(case.pipe, name).named_modules() if key.endswith(path))
    expected, is_tight = predictions(case, prompt="w8"), False
    cache = PromptCache.of_size("10MB")

    def forward(stock, self, x):
        if self is module and is_tight and cache.nbytes(None):
            raise torch.OutOfMemoryError("out of memory")
        return stock(self, x)

    handle = cfgcache.enable(case.pipe, prompt_cache=cache, strict=True)
    with mock.patch.object(type(module), "forward", rewritten(type(module), "forward", forward)):
        case()
        is_tight = True
        assert worst_error(predictions(case, prompt="w8"), expected) < 1e-4
    report = handle.report()
    assert "prompt cache was emptied" in str(report) and not report.prompt_cache_bytes and report.passes_from_cache


def test_a_block_of_options_can_go_without_the_cache():
    case = prompted.stable_diffusion()
    with cfgcache.enable(case.pipe, prompt_cache="10MB") as handle:
        with handle.options(prompt_cache=None):
            case()
        with handle.options(prompt_cache="1MB"):
            case(), case()
            assert uses(handle) == (4, 0)
        case()
        assert uses(handle) == (0, 4)


def test_calls_share_the_cache_only_within_a_salt():
    case, seen = prompted.stable_diffusion(), []
    with cfgcache.enable(case.pipe, prompt_cache="10MB") as handle:
        for salt in ("a", "b", None, "a"):
            with handle.options(cache_salt=salt):
                assert_stocks(case)
                seen.append((*uses(handle), handle.report().prompt_cache_bytes))
        for bad in ("", 7):
            with pytest.raises(ValueError, match="cache_salt must be"), handle.options(cache_salt=bad):
                pass
    assert seen == [(0, 4, held := seen[0][2])] * 3 + [(4, 0, held)]


@pytest.mark.parametrize("part", ["text_encoder", "unet"])
@pytest.mark.parametrize("edit", ["two signs", "rolled"])
def test_an_edit_that_keeps_a_rows_sum_is_a_miss(part, edit):
    case = prompted.stable_diffusion()
    weight = [x for name, x in getattr(case.pipe, part).named_parameters() if name.endswith(VALUES)][-1]
    with cfgcache.enable(case.pipe, prompt_cache="10MB") as handle:
        case()
        weight.data[2] = weight.data[2].roll(2) if edit == "rolled" else weight.data[2]
        weight.data[2, [1, 3]] *= -1 if edit == "two signs" else 1
        assert_stocks(case)
    assert uses(handle) == ((0, 4) if part == "text_encoder" else (2, 2))


@pytest.mark.parametrize("size", ["lots", "1", "-1GB", "infGB", "nanMB", "", -1, True, 1e9])
def test_a_bad_size_changes_nothing(size):
    pipe = build("sana").pipe
    stock = type(pipe)
    with pytest.raises((ValueError, TypeError), match="prompt_cache must be"):
        cfgcache.enable(pipe, prompt_cache=size)
    assert type(pipe) is stock
