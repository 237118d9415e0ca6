"""Check every attention backend on this device against float64, and time each on real shapes."""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from ..attention import attend, dispatch, fused, triton
from ..cli import CommandError, pick_device
from ..report import first_line
from .baselines import in_float64, padded_sdpa
from .cases import CHECKS, PLAIN, WORKLOADS, Case, Inputs

# As a share of the largest value in a query's row, since an average over many keys is small.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
BASELINE = "padded SDPA"
CPU_SHRINK = 8  # a CPU would take minutes for one call at full length
ROUNDS = 5
ROUND_SECONDS = 0.05


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="default: the accelerator, if there is one")
    parser.add_argument("--no-timing", action="store_true", help="check the results alone")


@torch.no_grad()
def run(options: argparse.Namespace) -> None:
    device = pick_device(options.device)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else str(device)
    print(f"{name}, torch {torch.__version__}")
    absent = {"fused": fused.absence(device), "triton": triton.absence(device)}
    for backend, reason in absent.items():
        if reason:
            print(f"{backend} is not available: {reason}")
    backends = [backend for backend in ("sdpa", "fused", "triton", "auto") if not absent.get(backend)]
    has_bfloat16 = device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)
    dtypes = [torch.float16, torch.float32]
    if has_bfloat16:
        dtypes.insert(0, torch.bfloat16)

    faults: list[str] = []
    try:
        _check(backends, device, dtypes, faults)
        if not options.no_timing:
            if "triton" in backends and triton.is_interpreted():
                print("\ntriton is not timed, since it runs in its interpreter")
                backends.remove("triton")
            _time(backends, device, torch.float32 if device.type == "cpu" else dtypes[0], faults)
    except RuntimeError as error:  # after an illegal access, a GPU fails every call
        faults.append(f"the check could not go on: {first_line(error)}")
    if faults:
        print("", *faults, sep="\n")
        raise CommandError(f"{len(faults)} of the calls gave a wrong result or failed")
    print("\nEvery result is right.")


def _check(backends: list[str], device: torch.device, dtypes: list[torch.dtype], faults: list[str]) -> None:
    print("\nThe largest relative difference from float64; - where a backend does not serve the call")
    _row("", backends)
    for name, case in CHECKS.items():
        for dtype in dtypes if name in PLAIN else dtypes[:1]:
            inputs = Inputs(case, device, dtype)
            label = f"{name}, {str(dtype).removeprefix('torch.')}"
            errors = error_cells(label, backend_calls(backends, inputs), in_float64(inputs), TOLERANCE[dtype], faults)
            _row(label, [errors.get(backend, "-") for backend in backends])


def _time(backends: list[str], device: torch.device, dtype: torch.dtype, faults: list[str]) -> None:
    shrink = CPU_SHRINK if device.type == "cpu" else 1
    share = f", with 1/{shrink} of the tokens" if shrink > 1 else ""
    print(f"\nOne layer's attention in {dtype}{share}")
    for name, case in WORKLOADS.items():
        try:
            _time_workload(name, Inputs(case.shrunk(shrink), device, dtype), backends, faults)
        except torch.OutOfMemoryError:
            print(f"\n{name}: does not fit in memory")


def _time_workload(name: str, inputs: Inputs, backends: list[str], faults: list[str]) -> None:
    baseline, unpad = padded_sdpa(inputs)
    calls = backend_calls(backends, inputs)
    # The baseline has rounding errors too, so the tolerance doubles. These calls also warm up.
    errors = error_cells(name, calls, unpad(baseline()).float(), 2 * TOLERANCE[inputs.q.dtype], faults)
    right = {backend: call for backend, call in calls.items() if errors[backend] not in ("WRONG", "FAILED")}
    seconds = _seconds({BASELINE: baseline} | right, inputs.q.device)
    flops, read = _work(inputs.case, inputs.q.itemsize)
    print()
    _row(name, ["ms", "TFLOP/s", "K/V GB/s", "speed-up"])
    for backend, taken in seconds.items():
        figures = [f"{1e3 * taken:.3f}", f"{flops / taken / 1e12:.3g}", f"{read / taken / 1e9:.1f}"]
        _row(f"  {backend}", [*figures, f"{seconds[BASELINE] / taken:.2f}x"])
    print("  fastest:", min((backend for backend in seconds if backend != "auto"), key=seconds.__getitem__))


def backend_calls(backends: list[str], inputs: Inputs) -> dict[str, Callable[[], Tensor]]:
    call = partial(attend, inputs.q, inputs.source, inputs.layout, key_bias=inputs.key_bias, masks=inputs.masks)
    # Triton is called directly, since `attend` would raise on a wrong result before its error could be measured.
    bare = partial(triton.attend, inputs.q, inputs.source, inputs.layout, None, inputs.key_bias)
    return {
        backend: bare if backend == "triton" else partial(call, backend=backend)
        for backend in backends
        if not dispatch.why_unsupported(backend, inputs.q, inputs.source, inputs.key_bias, inputs.masks is not None)
    }


def error_cells(
    label: str, calls: dict[str, Callable[[], Tensor]], expected: Tensor, tolerance: float, faults: list[str]
) -> dict[str, str]:
    """Returns a table cell with each call's error, and adds what is wrong to `faults`."""
    cells = {}
    sizes = expected.abs().amax(-1, keepdim=True).clamp(min=1e-4)
    for backend, call in calls.items():
        try:
            error = ((call().to(expected.device) - expected).abs() / sizes).max().item()
        except torch.OutOfMemoryError:
            raise
        except Exception as failure:  # a compiler or a driver may raise anything
            cells[backend] = "FAILED"
            faults.append(f"{backend}, {label}: {first_line(_root(failure))}")
            continue
        cells[backend] = f"{error:.1e}" if error <= tolerance else "WRONG"
        if not error <= tolerance:
            faults.append(f"{backend}, {label}: differs by {error:.2g}, where {tolerance:g} is allowed")
    return cells


def _root(error: BaseException) -> BaseException:
    return _root(error.__cause__) if error.__cause__ else error


def _seconds(calls: dict[str, Callable[[], Tensor]], device: torch.device) -> dict[str, float]:
    """Returns each call's median time, over rounds in which the calls take turns."""

    def timed(call: Callable[[], Tensor], repeats: int) -> float:
        _wait(device)
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        _wait(device)
        return (time.perf_counter() - start) / repeats

    repeats = {name: max(1, int(ROUND_SECONDS / timed(call, 1))) for name, call in calls.items()}
    rounds = [{name: timed(call, repeats[name]) for name, call in calls.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(times[name] for times in rounds) for name in calls}


def _wait(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def _work(case: Case, itemsize: int) -> tuple[int, int]:
    """Returns the FLOPs and the bytes of keys and values, without padding."""
    pairs = sum(q_len * k_len for q_len, k_len in zip(case.q_lens, case.key_counts, strict=True))
    return 4 * pairs * case.heads * case.head_dim, 2 * sum(case.key_counts) * case.kv_heads * case.head_dim * itemsize


def _row(label: str, cells: Sequence[str]) -> None:
    print(f"{label:<38}" + "".join(f"{cell:>10}" for cell in cells), flush=True)
