"""An image service on the demo model, with a budget for each request and the prompt cache.

    pip install ".[server]" && uvicorn examples.server:app
    curl localhost:8000/images -H 'content-type: application/json' -d '{"prompt": "a red boat", "budget": 0.5}'

The answer has the PNG, in base64, and cfgcache's report. A hit in the prompt cache shows in the time and the report,
so a request uses the cache only if it brings a secret `cache_salt`, and shares it only with those that bring the same.
"""

import asyncio
import base64
import copy
import io
import logging
import threading
from typing import Any

import torch
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field

import cfgcache
from cfgcache.integrations.diffusers import demo

log = logging.getLogger("uvicorn.error")
pipe = demo.load()
pipe.set_progress_bar_config(disable=True)
handle = cfgcache.enable(pipe, prompt_cache="64MB", on_report=lambda report: log.debug("%s", report))
workers = asyncio.Semaphore(2)
app = FastAPI()


class Job(BaseModel, extra="forbid", strict=True):
    prompt: str = Field(min_length=1, max_length=500)
    negative_prompt: str = Field("", max_length=500)
    seed: int = Field(0, ge=0, lt=2**63)
    steps: int = Field(20, ge=1, le=100)
    budget: float = Field(1.0, gt=0, le=1)
    cache_salt: str | None = Field(None, min_length=16, max_length=200)  # too long to guess


class Abandoned(Exception):
    """The client has gone."""


def draw(job: Job, gone: threading.Event) -> str:
    def stop_if_gone(*_: Any) -> dict[str, Any]:
        if gone.is_set():
            raise Abandoned
        return {}

    # As in stock, calls that run at once share the weights, and each needs a scheduler and a tokenizer of its own.
    own = copy.copy(pipe)
    own.scheduler, own.tokenizer = copy.deepcopy((pipe.scheduler, pipe.tokenizer))
    handle.add(own)
    image = own(
        job.prompt,
        job.negative_prompt,
        num_inference_steps=job.steps,
        generator=torch.Generator().manual_seed(job.seed),
        callback_on_step_end=stop_if_gone,
        **demo.SETTINGS,
    ).images[0]
    image.save(png := io.BytesIO(), "PNG")
    return base64.b64encode(png.getvalue()).decode()


@app.post("/images")
async def images(job: Job, request: Request) -> Any:
    gone = threading.Event()
    async with workers:
        cache = {"cache_salt": job.cache_salt} if job.cache_salt else {"prompt_cache": None}
        with handle.options(budget=job.budget, **cache):
            drawing = asyncio.create_task(asyncio.to_thread(draw, job, gone))
            while not drawing.done():
                if await request.is_disconnected():
                    gone.set()
                await asyncio.wait([drawing], timeout=0.05)
            if isinstance(drawing.exception(), Abandoned):
                return JSONResponse({"detail": "the client closed the request"}, 499)
            return {"png": drawing.result(), "report": handle.report().to_dict()}


@app.exception_handler(RequestValidationError)
def bad_request(_: Request, error: RequestValidationError) -> JSONResponse:
    """FastAPI's own answer repeats the input, and so fails on a NaN."""
    causes = (f"{problem['loc']!a}: {problem['msg']}" for problem in error.errors())
    return JSONResponse({"detail": "; ".join(causes)}, 422)
