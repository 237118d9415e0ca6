"""`compare`'s perceptual distance."""

import pytest
import torch
import transformers

import cfgcache
from cfgcache.integrations.diffusers import demo
from cfgcache.integrations.tools.compare.perceptual import Perceptual, distances, frames_of
from cfgcache.integrations.tools.outputs import Images
from tests.fixtures import joint_pipelines as joint


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    config = transformers.Dinov2Config(hidden_size=16, num_hidden_layers=2, num_attention_heads=2)
    transformers.Dinov2Model(config).save_pretrained(path := tmp_path_factory.mktemp("dinov2"))
    return str(path)


def test_it_orders_the_runs_and_is_given_only_when_asked(folder):
    pipe, call = demo.load(), demo.SETTINGS | {"num_inference_steps": 12, "budget": 0.75, "rounds": 1}
    result = cfgcache.compare(pipe, "a red boat", perceptual=folder, **call)
    exact, (budget,) = result.to_dict()["exact"], result.to_dict()["budgets"]
    assert exact["perceptual"] < 1e-8 < budget["perceptual"] < budget["fewer_steps"]["perceptual"]
    assert f"perceptual distance {budget['perceptual']:.2g}" in str(result)
    plain = cfgcache.compare((case := joint.sd3()).pipe, case.inputs, rounds=1)
    assert plain.to_dict()["exact"]["perceptual"] is None and "perceptual" not in str(plain)


@pytest.mark.parametrize("shape", [(1, 20, 30, 40, 3), (2, 8, 600, 1), (16, 16, 4)])
def test_video_grey_and_transparent_images(folder, shape):
    judge, frames = Perceptual(folder), frames_of({"images": Images(torch.rand(shape))})
    assert 1 <= len(frames) <= 8 and distances(judge.features(frames), judge.features(1 - frames)).min() > 0


@pytest.mark.parametrize(
    ("call", "error"), [({"perceptual": 1}, TypeError), ({"perceptual": True, "output_type": "latent"}, ValueError)]
)
def test_it_refuses_before_any_run_or_download(call, error):
    with pytest.raises(error, match="perceptual"):
        cfgcache.compare(joint.sd3().pipe, {}, **call)


@pytest.mark.hub
def test_the_pretrained_model_minds_another_subject_more_than_a_shift():
    pipe, judge = demo.load(), Perceptual()
    boat, tree = (
        torch.tensor(pipe(text, generator=torch.manual_seed(0), output_type="np", **demo.SETTINGS)[0])
        for text in ("a red boat on the sea at noon", "a red tree on the sea at noon")
    )
    shifted, other = distances(judge.features(torch.cat([boat.roll(2, 2), tree])), judge.features(boat))
    assert shifted < other / 2
