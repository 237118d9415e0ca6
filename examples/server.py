"""An image service on any text-to-image `DiffusionPipeline`, with a quality or a budget for each request.

    pip install ".[server]" && CFGCACHE_MODEL=HUB_ID_OR_FOLDER uvicorn examples.server:app   # or unset, for the demo
    curl localhost:8000/images -H 'content-type: application/json' -d '{"prompt": "a red boat", "psnr": 30}'

The answer has the PNG in base64, its estimated PSNR (null for stock's image, or with no audits) and cfgcache's report.
`missed_target` is true if the request's budget is too low for its `psnr`. A request whose client leaves is interrupted.
A hit in the prompt cache shows in the time and the report, so a request uses the cache only if it brings a secret
`cache_salt`, and shares it only with those that bring the same. A body of over 32 KiB is refused with status 413.
"""

import asyncio
import base64
import copy
import inspect
import io
import logging
import os
import threading
from typing import Any

import torch
from diffusers import DiffusionPipeline
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field
from starlette.middleware.body_limit import RequestBodyLimitMiddleware

import cfgcache
from cfgcache.integrations.diffusers import demo

MAX_BODY_BYTES = 32 * 1024  # twice the longest job, with every letter escaped
MAX_CAUSES = 3  # in the answer to a bad request
MAX_NAME_LENGTH = 60  # of a field that it names

log = logging.getLogger("uvicorn.error")
model = os.environ.get("CFGCACHE_MODEL")
device = torch.accelerator.current_accelerator(check_available=True)
dtype = torch.bfloat16 if model and device else torch.float32
pipe = (DiffusionPipeline.from_pretrained(model, dtype=dtype) if model else demo.load()).to(device)
settings = {} if model else demo.SETTINGS
parameters = inspect.signature(pipe.__call__).parameters
pipe.set_progress_bar_config(disable=True)
handle = cfgcache.enable(pipe, prompt_cache="1GB", on_report=lambda report: log.debug("%s", report))
workers = asyncio.Semaphore(1 if device else 2)  # one call keeps a GPU busy
app = FastAPI()
app.add_middleware(RequestBodyLimitMiddleware, max_body_size=MAX_BODY_BYTES)


class Job(BaseModel, extra="forbid", strict=True):
    prompt: str = Field(min_length=1, max_length=500)
    negative_prompt: str | None = Field(None, max_length=500)
    seed: int = Field(0, ge=0, lt=2**63)
    steps: int | None = Field(None, ge=1, le=100)
    psnr: float | None = Field(None, gt=0, allow_inf_nan=False)
    budget: float | None = Field(None, gt=0, le=1)
    cache_salt: str | None = Field(None, min_length=16, max_length=200)  # too long to guess

    @property
    def arguments(self) -> dict[str, Any]:
        named = {"prompt": self.prompt, "negative_prompt": self.negative_prompt, "num_inference_steps": self.steps}
        return {name: value for name, value in named.items() if value is not None}


class Abandoned(Exception):
    """The client has gone."""


def draw(job: Job, gone: threading.Event) -> str:
    def stop_if_gone(*_: Any) -> dict[str, Any]:
        if gone.is_set():
            own._interrupt = True  # diffusers' switch, which marks the report as cancelled
            raise Abandoned  # since not every pipeline obeys it, and those that do still decode
        return {}

    # As in stock, calls that run at once share the weights, and each needs schedulers and tokenizers of its own.
    own = copy.copy(pipe)
    stateful = {name: part for name, part in pipe.components.items() if "scheduler" in name or "tokenizer" in name}
    vars(own).update(copy.deepcopy(stateful))
    handle.add(own)
    callback = {"callback_on_step_end": stop_if_gone} if "callback_on_step_end" in parameters else {}
    image = own(**job.arguments, generator=torch.Generator().manual_seed(job.seed), **callback, **settings).images[0]
    image.save(png := io.BytesIO(), "PNG")
    return base64.b64encode(png.getvalue()).decode()


@app.post("/images")
async def images(job: Job, request: Request) -> Any:
    if unknown := job.arguments.keys() - parameters.keys():
        return JSONResponse({"detail": f"this model takes no {min(unknown)}"}, 422)
    gone = threading.Event()
    async with workers:
        cache = {"cache_salt": job.cache_salt} if job.cache_salt else {"prompt_cache": None}
        with handle.options(psnr=job.psnr, budget=job.budget, **cache):
            drawing = asyncio.create_task(asyncio.to_thread(draw, job, gone))
            while not drawing.done():
                if await request.is_disconnected():
                    gone.set()
                await asyncio.wait([drawing], timeout=0.05)
            report = handle.report()
    if isinstance(drawing.exception(), Abandoned):
        return JSONResponse({"detail": "the client closed the request"}, 499)
    png = drawing.result()
    estimate = min(report.estimated_psnr, default=None)
    return {"png": png, "estimated_psnr": estimate, "missed_target": report.missed_target, "report": report.to_dict()}


@app.exception_handler(RequestValidationError)
def bad_request(_: Request, error: RequestValidationError) -> JSONResponse:
    """FastAPI's own answer repeats the input, and so fails on a NaN."""
    problems = error.errors()
    causes = [f"{problem['loc'][-1]!a:.{MAX_NAME_LENGTH}}: {problem['msg']}" for problem in problems[:MAX_CAUSES]]
    if len(problems) > MAX_CAUSES:
        causes.append(f"and {len(problems) - MAX_CAUSES} more")
    return JSONResponse({"detail": "; ".join(causes)}, 422)
