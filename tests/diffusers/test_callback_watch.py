"""A callback that leaves the model alone costs no reading of it, and one that does not is still followed."""

import ctypes
import io
import logging
import queue
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from peft import LoraConfig
from tqdm import TMonitor, tqdm

import cfgcache
from cfgcache.integrations.common import changes
from cfgcache.integrations.diffusers.scope import run
from tests.fixtures import internals
from tests.fixtures.harness import build, predictions, worst_error
from tests.fixtures.probes import at_step
from tests.fixtures.weights import offload


class Progress:
    """What apps do in a callback."""

    def __init__(self):
        self.bar, self.updates, self.state = tqdm(file=io.StringIO(), mininterval=0), queue.Queue(), {}

    def __call__(self, pipe, step, timestep, tensors):
        self.bar.update()
        self.updates.put(step)
        self.state["spread"] = float(tensors["latents"].std()), timestep.item(), pipe.device, pipe.transformer.dtype
        logging.getLogger("app").warning("step %d of %d", step, pipe.num_timesteps)
        return tensors


@pytest.mark.parametrize("options", [{}, {"budget": 0.6}])
@pytest.mark.parametrize("way", [None, "sequential", "block"])
@pytest.mark.parametrize("name", ["qwen-image", "sana"])
def test_a_progress_callback_costs_no_checksum_and_no_second_survey(name, way, options):
    case, progress = build(name), Progress()
    case = offload(case, way) if way else case
    with (
        cfgcache.enable(case.pipe, strict=True, **options) as handle,
        mock.patch.object(changes, "checksum") as checksum,
        mock.patch.object(changes, "gathered", wraps=changes.gathered) as glance,
        mock.patch.object(run, "Survey", wraps=run.Survey) as survey,
    ):
        case(num_inference_steps=10, output_type="latent", callback_on_step_end=progress)
    assert progress.updates.qsize() == 10 and handle.report().applied
    assert (checksum.call_count, survey.call_count, glance.call_count) == (0, 1, len(options))


def test_tqdms_monitor_may_wake_during_a_callback():
    case = build("sana")
    monitor = TMonitor(tqdm, 1e-4)
    try:
        with cfgcache.enable(case.pipe), mock.patch.object(changes, "checksum") as checksum:
            case(output_type="latent", callback_on_step_end=lambda *_: sum(range(10**6)) and {})
    finally:
        monitor.exit()
    assert not checksum.called


def test_a_preview_costs_no_checksum_either(tmp_path):
    def preview(pipe, step, timestep, tensors):
        images.append(pipe.vae.decode(tensors["latents"]).sample.numpy())
        return {}

    case, images = build("sd"), []
    case.denoiser.save_pretrained(tmp_path)  # weights that lie in a mapped file are no cause for doubt
    case.pipe.unet = type(case.denoiser).from_pretrained(tmp_path)
    with cfgcache.enable(case.pipe, strict=True) as handle, mock.patch.object(changes, "checksum") as checksum:
        case(callback_on_step_end=preview)
    assert images and handle.report().caches_built == 1 and not checksum.called


def earlier_array(layer):
    array = layer.weight.detach().numpy()
    return lambda: array.__imul__(-2)


def array_in_a_library(layer):
    holder = torch.nn.Module()  # which is not looked into
    holder.array = layer.weight.detach().numpy()
    return lambda: holder.array.__imul__(-2)


def weight_made_from_an_array(layer):
    store = types.SimpleNamespace(arrays=[layer.weight.detach().numpy().copy()])
    layer.weight.data = torch.from_numpy(store.arrays[0])
    return lambda: store.arrays[0].__imul__(-2)


def earlier_pointer(layer):
    address, size = layer.weight.data_ptr(), layer.weight.nbytes
    return lambda: ctypes.memset(address, 0, size)


def earlier_view(layer):
    view = layer.weight.data[1:]
    return lambda: torch.mul(view, -2, out=view)


def earlier_table(layer):
    table, other = internals.parameter_table(layer), torch.nn.Parameter(-2 * layer.weight.data)
    return lambda: table.update(weight=other)


def in_a_thread(edit):
    thread = threading.Thread(target=edit)
    thread.start()
    thread.join()


def in_a_pool(edit):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(edit).result()


def polled_worker(layer):
    def work():
        asked.wait()
        layer.weight.data.mul_(-2)
        done.append(True)

    def edit():
        asked.set()
        while not done:
            pass

    asked, done = threading.Event(), []
    threading.Thread(target=work, daemon=True).start()
    return edit


def replacement(put):
    def prepare(layer):
        other = torch.nn.Parameter(-2 * layer.weight.data)
        return lambda: put(layer, other)

    return prepare


def under_a_profiler(layer):
    def edit():
        sys.setprofile(None)
        layer.weight.data.mul_(-2)

    return edit


EDITS = {
    "an earlier array": earlier_array,
    "an array out of sight": array_in_a_library,
    "a weight made from an array": weight_made_from_an_array,
    "an earlier pointer": earlier_pointer,
    "an earlier view": earlier_view,
    "an earlier table": earlier_table,
    "a thread": lambda layer: lambda: in_a_thread(lambda: layer.weight.data.mul_(-2)),
    "a pool": lambda layer: lambda: in_a_pool(lambda: layer.weight.data.mul_(-2)),
    "a worker that is polled": polled_worker,
    "foreach": lambda layer: lambda: internals.foreach_mul_([layer.weight], -2),
    "a state dict": lambda layer: lambda: layer.load_state_dict({k: -2 * x for k, x in layer.state_dict().items()}),
    "a new parameter": replacement(lambda layer, other: setattr(layer, "weight", other)),
    "past setattr": replacement(lambda layer, other: internals.parameter_table(layer).update(weight=other)),
    "a hook": lambda layer: lambda: layer.register_forward_hook(lambda module, args, output: -2 * output),
    "a forward": lambda layer: lambda: vars(layer).update(forward=lambda x: -2 * type(layer).forward(layer, x)),
    "its own profiler": under_a_profiler,
    "compiled code": lambda layer: torch.compile(lambda: layer.weight.neg_(), backend="eager"),
}


@pytest.mark.filterwarnings("ignore::cfgcache.FallbackWarning")
@pytest.mark.parametrize("how", EDITS)
def test_every_way_to_edit_a_layer_is_followed(how):
    def run_with(prepare, enabled):
        case = build("sana", num_layers=1)
        edit = prepare(case.denoiser.transformer_blocks[0].attn2.to_v)

        def callback(pipe, step, *_):
            if step == 1:
                edit()
            return {}

        with cfgcache.enable(case.pipe) if enabled else nullcontext() as handle:
            seen = predictions(case, num_inference_steps=4, output_type="latent", callback_on_step_end=callback)
        assert not enabled or handle.report().passes_from_cache
        return seen

    expected, untouched = run_with(EDITS[how], False), run_with(lambda layer: lambda: None, False)
    assert worst_error(run_with(EDITS[how], True), expected) < 1e-4 < 1e-3 < worst_error(untouched, expected)


def test_a_scale_that_is_written_straight_into_a_lora():
    def run_with(enabled):
        case = build("sana", num_layers=1)
        case.denoiser.add_adapter(LoraConfig(r=4, target_modules=["to_v"], init_lora_weights=False), "style")
        scaling = case.denoiser.transformer_blocks[0].attn2.to_v.scaling
        with cfgcache.enable(case.pipe, strict=True) if enabled else nullcontext() as handle:
            callback = at_step(1, lambda *_: scaling.update(style=9.0))
            return predictions(case, num_inference_steps=4, callback_on_step_end=callback), handle

    (expected, _), (got, handle) = run_with(False), run_with(True)
    assert worst_error(got, expected) < 1e-4 and handle.report().caches_built == 2


def test_a_pipeline_still_sees_the_callbacks_class_and_attributes():
    def call(self, callback_on_step_end, **given):
        callback_on_step_end.state["kind"] = isinstance(callback_on_step_end, Progress)
        callback_on_step_end.total = 3
        return stock.__call__(self, callback_on_step_end=callback_on_step_end, **given)

    case, progress = build("sana", num_layers=1), Progress()
    stock = type(case.pipe)
    case.pipe.__class__ = type("Mine", (stock,), {"__call__": call})
    with cfgcache.enable(case.pipe, strict=True):
        case(callback_on_step_end=progress)
    assert progress.state["kind"] and progress.total == progress.updates.qsize()


def test_a_callback_that_fails_leaves_no_watch_behind():
    case = build("sana", num_layers=1)
    with cfgcache.enable(case.pipe), pytest.raises(ZeroDivisionError):
        case(callback_on_step_end=lambda *_: 1 / 0)
    assert sys.getprofile() is None and not torch.overrides.has_torch_function((torch.ones(1),))
