"""examples/server.py under uvicorn, with a real client."""

import asyncio
import base64
import copy
import functools
import gc
import io
import json
import random
import runpy
import socket
import threading
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

from cfgcache.integrations.diffusers import demo

httpx, uvicorn = pytest.importorskip("httpx"), pytest.importorskip("uvicorn")
pytestmark = pytest.mark.slow

PROMPTS = "a red boat", "a lighthouse at dusk", "a green tree in the snow"
SERVER = Path(__file__).parents[1] / "examples" / "server.py"
SALT = "one client's secret"


@pytest.fixture(scope="module")
def service():
    with pytest.MonkeyPatch.context() as patch, socket.create_server(("127.0.0.1", 0)) as listener:
        patch.setattr(demo, "SETTINGS", demo.SETTINGS | {"height": 32, "width": 32, "max_sequence_length": 12})
        example = runpy.run_path(str(SERVER))
        server = uvicorn.Server(uvicorn.Config(example["app"], log_config=None))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        yield example, f"http://127.0.0.1:{listener.getsockname()[1]}/images"
        server.should_exit = True
        thread.join()


def live_bytes():
    gc.collect()
    return sum(each.nbytes for each in gc.get_objects() if type(each) is torch.Tensor)


def test_200_mixed_requests(service, monkeypatch):
    example, url = service
    rng = random.Random(0)
    reports = []
    monkeypatch.setattr(example["log"], "debug", lambda _, report: reports.append(report))
    stock = copy.copy(example["pipe"])

    @functools.cache
    def twin(prompt, seed, steps, cache_salt):
        generator = torch.Generator().manual_seed(seed)
        return np.array(stock(prompt, "", num_inference_steps=steps, generator=generator, **demo.SETTINGS)[0][0], int)

    def job(index):
        kinds = {0: {"steps": 100}, 1: {"steps": 20, "budget": 0.5}, 2: {"steps": 0}}
        usual = {"prompt": rng.choice(PROMPTS), "seed": rng.randrange(2), "steps": rng.choice([2, 3])}
        return usual | {"cache_salt": SALT} | kinds.get(index % 20, {})

    async def send(client, slots, job):
        async with slots:
            try:
                return await asyncio.wait_for(client.post(url, json=job), 0.3 if job["steps"] == 100 else 120)
            except asyncio.TimeoutError:
                return None

    async def send_all(jobs):
        async with httpx.AsyncClient(trust_env=False, timeout=None) as client:
            slots = asyncio.Semaphore(8)
            return await asyncio.gather(*(send(client, slots, job) for job in jobs))

    held = []
    for jobs in ([job(index) for index in range(100)] for _ in range(2)):
        for sent, answer in zip(jobs, asyncio.run(send_all(jobs)), strict=True):
            if sent["steps"] in (0, 100):
                assert answer is None or answer.status_code == (200 if sent["steps"] else 422)
                continue
            report, png = answer.json()["report"], base64.b64decode(answer.json()["png"])
            assert report["spent"] == sent.get("budget", 1) and not report["fallbacks"]
            assert report["passes"] + report["passes_predicted"] == sent["steps"]
            if "budget" not in sent:  # rounding may tip a pixel to the next level
                assert report["exact"] and abs(np.array(Image.open(io.BytesIO(png))) - twin(**sent)).max() <= 1
        held.append(live_bytes())
    assert held[1] <= held[0] and reports[-1].prompt_cache_bytes == reports[99].prompt_cache_bytes
    cancelled = [report for report in reports if report.cancelled]
    assert cancelled and min(report.passes for report in cancelled) < 100
    assert all(report.cancelled for report in reports if report.error)
    assert sum(report.prompt_cache_misses for report in reports) <= 2 * 2 * (len(PROMPTS) + 1)


def test_a_request_may_ask_for_a_quality(service):
    def ask(**more):
        return httpx.post(service[1], json={"prompt": "a red boat"} | more, trust_env=False, timeout=60).json()

    first, low, _, high = ask(psnr=20), ask(psnr=20), ask(psnr=20, seed=1), ask(psnr=35)
    assert first["report"]["measured_psnr"] and first["estimated_psnr"] is None
    assert low["report"]["spent"] < high["report"]["spent"] and 20 < low["estimated_psnr"] < high["estimated_psnr"]
    assert ask(steps=2)["estimated_psnr"] is None
    assert ask(psnr=80, budget=0.3)["missed_target"] and not low["missed_target"]


def test_it_serves_the_model_that_it_is_given(tmp_path, monkeypatch):
    from fastapi.testclient import TestClient

    parts = demo.load().components
    parts["transformer"].register_to_config(sample_size=4)
    diffusers.SanaPAGPipeline(**parts).save_pretrained(tmp_path)
    monkeypatch.setenv("CFGCACHE_MODEL", str(tmp_path))
    example = runpy.run_path(str(SERVER))
    example["settings"].update(demo.SETTINGS, height=32, width=32, pag_scale=0)
    with TestClient(example["app"]) as client:
        answer = client.post("/images", json={"prompt": "a red boat", "steps": 12, "budget": 0.5}).json()
    assert answer["report"]["target"] == "SanaPAGPipeline" and answer["report"]["spent"] == 0.5


def test_a_client_learns_nothing_of_what_others_asked(service):
    def cache_use(prompt, **salt):
        report = httpx.post(service[1], json={"prompt": prompt, "steps": 2} | salt, trust_env=False).json()["report"]
        return [report[f"prompt_cache_{name}"] for name in ("hits", "misses", "bytes")], report["condition_tokens"]

    first = cache_use("a blue car", cache_salt="alice" * 4)
    assert cache_use("a blue car", cache_salt="bob" * 6) == first and first[0][0] == 0 < first[0][1]
    assert cache_use("a blue car") == cache_use("a blue car") == ([0, 0, 0], first[1])
    assert cache_use("a blue car", cache_salt="alice" * 4)[0] == [first[0][1], 0, first[0][2]]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("{}", "prompt"),
        ("not json", "JSON"),
        ('{"prompt": "a boat", "budget": 0}', "budget"),
        ('{"prompt": "a boat", "budget": NaN}', "budget"),
        ('{"prompt": "a boat", "psnr": -1}', "psnr"),
        ('{"prompt": "a boat", "psnr": Infinity}', "psnr"),
        ('{"prompt": "a boat", "steps": 100000}', "steps"),
        ('{"prompt": "a boat", "seed": 1e30}', "seed"),
        ('{"prompt": "\\ud800"}', "prompt"),
        ('{"prompt": "a boat", "sede": 1}', "sede"),
        ('{"prompt": "a boat", "cache_salt": "1"}', "cache_salt"),
    ],
)
def test_a_bad_request_is_told_the_cause(service, body, cause):
    answer = httpx.post(service[1], content=body, headers={"content-type": "application/json"}, trust_env=False)
    assert answer.status_code == 422 and cause in answer.json()["detail"]


@pytest.mark.parametrize("is_chunked", [False, True])
def test_a_body_over_the_limit_is_not_read(service, is_chunked):
    example = service[0]
    chunk = b" " * 1024
    read, sent = [], []
    headers = [(b"content-type", b"application/json")]
    if not is_chunked:
        headers.append((b"content-length", b"%d" % (1000 * len(chunk))))

    async def receive():
        read.append(chunk)
        return {"type": "http.request", "body": chunk, "more_body": len(read) < 1000}

    async def send(message):
        sent.append(message)

    scope = {"type": "http", "method": "POST", "path": "/images", "query_string": b"", "headers": headers}
    asyncio.run(example["app"](scope, receive, send))
    assert sent[0]["status"] == 413 and len(read) == (33 if is_chunked else 0)


def test_the_longest_job_is_within_the_limit(service):
    job = {"prompt": "🌊" * 500, "negative_prompt": "🌊" * 500, "cache_salt": "🌊" * 200, "steps": 1, "budget": None}
    headers = {"content-type": "application/json"}
    assert httpx.post(service[1], content=json.dumps(job), headers=headers, trust_env=False).status_code == 200


@pytest.mark.parametrize("unknown", [dict.fromkeys(range(2000), 0), {"灯" * 2000: 0}], ids=["many", "long"])
def test_an_error_is_short(service, unknown):
    answer = httpx.post(service[1], json={"prompt": "a boat"} | unknown, trust_env=False)
    assert answer.status_code == 422 and len(answer.content) < 500
