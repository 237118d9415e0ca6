"""Flash attention over packed sequences, each with a cached prefix and fresh keys that are read where they lie.

A program takes one tile of queries for one key head. The tile's rows are (token, query head) pairs, so the query heads
that share a key head share its loads too. Upper-case arguments are compile-time constants. Strides come in units of
`ALIGN` elements, which tells the compiler that rows of 40 or 72 dims can still be loaded 16 bytes at a time.
"""

# mypy: disable-error-code="no-untyped-def, index"
# Triton reads annotations as the types of a kernel's arguments, so only the constants have them.

import triton
import triton.language as tl

from ..layout import SPAN_FIELDS
from ..quantised import GROUP

_FIELDS = tl.constexpr(len(SPAN_FIELDS))
_GROUP = tl.constexpr(GROUP)
_LOG2_E = tl.constexpr(1.4426950408889634)
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

_STRIDES = [f"{tensor}_{axis}" for tensor in ("q", "k", "v", "k_cache", "v_cache") for axis in ("token", "head")]


# fmt: off
@triton.jit(do_not_specialize=[*_STRIDES, "table_width", "tokens", "kv_heads", "tiles", "splits", "window"])
def attention(
    q, k, v, k_cache, v_cache, bias, spans, table, out, stats,
    q_token, q_head, k_token, k_head, v_token, v_head, k_cache_token, k_cache_head, v_cache_token, v_cache_head,
    table_width, tokens, kv_heads, tiles, splits, window, scale,
    SHARING: tl.constexpr, K_DIM: tl.constexpr, V_DIM: tl.constexpr, K_BLOCK: tl.constexpr, V_BLOCK: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, ALIGN: tl.constexpr, CACHE_ALIGN: tl.constexpr,
    CAUSAL: tl.constexpr, WINDOWED: tl.constexpr, PAGE: tl.constexpr, BITS: tl.constexpr,
):
    # Neighbouring programs read the same keys. Causal tiles that come last see the most, so they start first.
    program = tl.program_id(0)
    tile, split = tiles - 1 - program % tiles, program // tiles % splits
    kv_head, sequence = program // tiles // splits % kv_heads, program // tiles // splits // kv_heads
    span = spans + sequence * _FIELDS
    q_start, q_len, k_start, k_len = tl.load(span), tl.load(span + 1), tl.load(span + 2), tl.load(span + 3)
    prefix_start, prefix_len, bias_start = tl.load(span + 4), tl.load(span + 5), tl.load(span + 6)
    if tile * ROWS >= q_len * SHARING:
        return

    pairs = tile * ROWS + tl.arange(0, ROWS)
    token, head = pairs // SHARING, (kv_head * SHARING + pairs % SHARING).to(tl.int64)
    real = token < q_len
    queries = _tile(q + ((q_start + token).to(tl.int64) * q_token + head * q_head) * ALIGN, real, K_DIM, K_BLOCK)

    # Keys are numbered through the prefix and on through the fresh ones. This program takes `low` to `high`,
    # and every one of its queries sees those before `clear`.
    total = prefix_len + k_len
    places = token + total - q_len
    low, high, clear = tl.zeros_like(total), total, total
    if CAUSAL:
        first = tile * ROWS // SHARING + total - q_len
        high, clear = tl.minimum(total, (tile * ROWS + ROWS - 1) // SHARING + total - q_len + 1), first + 1
        if WINDOWED:
            low = tl.maximum(0, first + 1 - window)
    if stats is not None:
        share = tl.cdiv(tl.maximum(high - low, 0), splits * KEYS) * KEYS
        low += split * share
        high = tl.minimum(high, low + share)

    # A bias may be too large to scale, so with one the scores stay in natural units.
    if bias is None:
        scale *= _LOG2_E
    else:
        bias += bias_start
    if table is not None:
        table += sequence.to(tl.int64) * table_width
    kv_head = kv_head.to(tl.int64)
    mixed = tl.zeros((ROWS, V_BLOCK), tl.float32)
    peak, weight = tl.full((ROWS,), float("-inf"), tl.float32), tl.zeros((ROWS,), tl.float32)
    if k_cache is not None:
        mixed, peak, weight = _segment(
            mixed, peak, weight, queries, places, window, scale, bias,
            k_cache + kv_head * k_cache_head * CACHE_ALIGN, v_cache + kv_head * v_cache_head * CACHE_ALIGN,
            k_cache_token, v_cache_token, table, prefix_start, low, tl.minimum(high, prefix_len), clear,
            K_DIM, V_DIM, K_BLOCK, V_BLOCK, KEYS, CACHE_ALIGN, CAUSAL, WINDOWED, PAGE, BITS,
        )
    if k is not None:
        mixed, peak, weight = _segment(
            mixed, peak, weight, queries, places, window, scale, bias,
            k + kv_head * k_head * ALIGN, v + kv_head * v_head * ALIGN,
            k_token, v_token, None, k_start - prefix_len, tl.maximum(low, prefix_len), high, clear,
            K_DIM, V_DIM, K_BLOCK, V_BLOCK, KEYS, ALIGN, CAUSAL, WINDOWED, 0, 0,
        )

    rows = (split.to(tl.int64) * tokens + q_start + token) * (kv_heads * SHARING) + head
    if stats is None:
        mixed /= tl.where(weight == 0, 1.0, weight)[:, None]
    else:
        tl.store(stats + 2 * rows, peak, real)
        tl.store(stats + 2 * rows + 1, weight, real)
    dims = tl.arange(0, V_BLOCK)[None, :]
    tl.store(out + rows[:, None] * V_DIM + dims, mixed.to(out.dtype.element_ty), real[:, None] & (dims < V_DIM))


@triton.jit
def _segment(
    mixed, peak, weight, queries, places, window, scale, bias, k, v, k_token, v_token, table, shift, low, high, clear,
    K_DIM: tl.constexpr, V_DIM: tl.constexpr, K_BLOCK: tl.constexpr, V_BLOCK: tl.constexpr, KEYS: tl.constexpr,
    ALIGN: tl.constexpr, CAUSAL: tl.constexpr, WINDOWED: tl.constexpr, PAGE: tl.constexpr, BITS: tl.constexpr,
):
    """Adds keys `low` to `high` to the running softmax: first the tiles that need no mask, then the edge."""
    middle = low if WINDOWED else low + tl.maximum(tl.minimum(high, clear) - low, 0) // KEYS * KEYS
    for EDGE in tl.static_range(WINDOWED, 2):
        for start in range(middle if EDGE else low, high if EDGE else middle, KEYS):
            keys = start + tl.arange(0, KEYS)
            inside = keys < high if EDGE else None
            rows = keys + shift
            if PAGE:
                rows = _gather(table + rows // PAGE, inside) * PAGE + rows % PAGE
            rows = rows.to(tl.int64) * ALIGN
            tile = _values(k + rows * k_token, inside, queries.dtype, K_DIM, K_BLOCK, BITS)
            scores = _dot(queries, tl.trans(tile), None) * scale
            if bias is not None:
                scores += _gather(bias + keys, inside)[None, :]
            if EDGE:
                visible = inside[None, :]
                if CAUSAL:
                    visible = visible & (keys[None, :] <= places[:, None])
                if WINDOWED:
                    visible = visible & (keys[None, :] > places[:, None] - window)
                scores = tl.where(visible, scores, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            base = tl.where(new_peak == float("-inf"), 0.0, new_peak)  # a row may have seen no key yet
            shares, kept = _exp(scores - base[:, None], bias is not None), _exp(peak - base, bias is not None)
            peak = new_peak
            weight = weight * kept + tl.sum(shares, 1)
            tile = _values(v + rows * v_token, inside, queries.dtype, V_DIM, V_BLOCK, BITS)
            mixed = _dot(shares.to(queries.dtype), tile, mixed * kept[:, None])
    return mixed, peak, weight


@triton.jit(do_not_specialize=["rows", "splits"])
def combine(
    parts, stats, out, rows, splits,
    V_DIM: tl.constexpr, V_BLOCK: tl.constexpr, SPLITS: tl.constexpr, BIASED: tl.constexpr,
):
    """Joins one query head's results over the splits of its keys."""
    row = tl.program_id(0).to(tl.int64)
    split = tl.arange(0, SPLITS)
    used = split < splits
    own = split.to(tl.int64) * rows + row
    peaks = tl.load(stats + 2 * own, used, float("-inf"))
    peak = tl.max(peaks)
    kept = _exp(peaks - tl.where(peak == float("-inf"), 0.0, peak), BIASED)
    weight = tl.sum(kept * tl.load(stats + 2 * own + 1, used, 0.0))
    mixed = tl.sum(kept[:, None] * _tile(parts + own * V_DIM, used, V_DIM, V_BLOCK), 0)
    dims = tl.arange(0, V_BLOCK)
    mixed /= tl.where(weight == 0, 1.0, weight)
    tl.store(out + row * V_DIM + dims, mixed.to(out.dtype.element_ty), dims < V_DIM)
# fmt: on


@triton.jit
def _values(rows, inside, DTYPE: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr, BITS: tl.constexpr):
    """Loads a [keys, BLOCK] tile of keys or values, and dequantises it. quantised.py describes the words."""
    if BITS:
        PER_WORD: tl.constexpr = 32 // BITS
        WORDS: tl.constexpr = (DIM + PER_WORD - 1) // PER_WORD
        LAST_GROUP: tl.constexpr = DIM // _GROUP - (DIM >= _GROUP)
        words = _tile(rows, inside, WORDS, BLOCK // PER_WORD)
        owners = tl.minimum(tl.arange(0, BLOCK // PER_WORD) * PER_WORD // _GROUP, LAST_GROUP)
        groups = _gather(rows[:, None] + WORDS + owners[None, :], None if inside is None else inside[:, None])
        scale, offset = (groups & -0x10000).to(tl.float32, bitcast=True), (groups << 16).to(tl.float32, bitcast=True)
        codes = (words[:, :, None] >> (tl.arange(0, PER_WORD) * BITS)[None, None, :]) & ((1 << BITS) - 1)
        # Past DIM this gives the offset and not 0, but the queries are 0 there, and the output is cut.
        tile = tl.reshape(codes.to(tl.float32) * scale[:, :, None] + offset[:, :, None], (rows.shape[0], BLOCK))
    else:
        tile = _tile(rows, inside, DIM, BLOCK)
    return tile.to(DTYPE)


@triton.jit
def _tile(rows, inside, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Loads a tile with zeros outside its rows and width, so that nothing in a spare slot is ever read."""
    columns = tl.arange(0, BLOCK)[None, :]
    if WIDTH == BLOCK:
        mask = None if inside is None else inside[:, None]
    else:
        mask = columns < WIDTH if inside is None else inside[:, None] & (columns < WIDTH)
    return _gather(rows[:, None] + columns, mask)


@triton.jit
def _gather(pointers, mask):
    return tl.load(pointers) if mask is None else tl.load(pointers, mask, 0)


@triton.jit
def _dot(a, b, addend):
    if INTERPRETED:  # the interpreter's bfloat16 product is wrong
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, addend, input_precision="ieee")


@triton.jit
def _exp(x, NATURAL: tl.constexpr):
    return tl.exp2(x * _LOG2_E if NATURAL else x)
