"""A short convolution and the gated delta rule (arXiv 2412.06464) over a tree, each with a reference for any device.

Both read `slots`, [rows, heads, slots, size], which hold one token's inputs each. The last `width` slots are the
nodes of this pass. `lineage` is [rows, width], and holds each node's parent. The root's is -1, less the number of
unused slots just before the nodes, which a row has if it is shorter than the longest row.
Steps are taken one token at a time, so that no result depends on how the text was cut into passes.
"""

import torch
from torch import Tensor

from anpd.jit import inner
from anpd.kernels import simd as v
from anpd.kernels.launch import KINDS, Described, Kernel, dense, readable, unpack_descriptor
from anpd.kernels.shares import pieces_for, pieces_for_all
from anpd.kernels.simd import LANES, VECTOR


def convolve_reference(slots: Tensor, lineage: Tensor, taps: Tensor, bias: Tensor | None) -> Tensor:
    """Convolve `slots` of one head into [rows, width, channels]. `taps` is [length, channels], oldest first."""
    (rows, width), first = lineage.shape, slots.shape[2] - lineage.shape[1]
    numbers = torch.arange(slots.shape[2], device=slots.device).expand(rows, -1)
    before = torch.cat((numbers[:, :first] - 1, first + lineage), dim=1)
    at, exact = numbers[:, first:], torch.promote_types(slots.dtype, torch.float32)
    out = slots.new_zeros((rows, width, slots.shape[3]), dtype=exact)
    for tap in taps.flip(0):
        out += slots[:, 0].gather(1, at[..., None].expand_as(out)).to(exact) * tap
        at = before.gather(1, at)
    return (out if bias is None else out + bias).to(slots.dtype)


def convolve(slots: Tensor, lineage: Tensor, taps: Tensor, bias: Tensor | None) -> Tensor | None:
    dtype, (rows, _, _, channels), width = slots.dtype, slots.shape, lineage.shape[1]
    if not (dtype in KINDS and readable(slots, dtype) and dense(lineage, torch.int64) and len(lineage) == rows):
        return None
    bias = None if bias is None else bias.contiguous()
    if not all(part is None or (dense(part, dtype) and part.shape[-1] == channels) for part in (taps, bias)):
        return None
    out = taps.new_empty((rows, width, channels))
    described = Described(out.unsqueeze(1)), Described(slots), _described(lineage)
    _convolve(pieces_for(out.numel()), 0, *described, taps, bias, KINDS[dtype], rows, channels, len(taps))
    return out


def _described(lineage: Tensor) -> Described:
    return Described(lineage.unsqueeze(1).unsqueeze(3))


@Kernel
def _convolve(
    piece: int, pieces: int, _: int, out_at: int, slots_at: int, lineage_at: int, taps: int, bias: int,
    kind: int, rows: int, channels: int, length: int,
) -> None:  # fmt: skip
    slots, row_step, _, step, count = unpack_descriptor(slots_at)
    lineage, _, _, _, width = unpack_descriptor(lineage_at)
    out, size, first = v.peek_integer(out_at), v.size_of(kind), count - width
    for place in range(rows * width * piece // pieces, rows * width * (piece + 1) // pieces):
        row, node = place // width, place % width
        parents = lineage + 8 * row * width
        for n in range(0, channels, LANES):
            at, y = first + node, v.read(bias + n * size, kind, channels - n) if bias else v.splat(0)
            for tap in range(length - 1, -1, -1):
                x = v.read(slots + row * row_step + at * step + n * size, kind, channels - n)
                y = v.fma(x, v.read(taps + (tap * channels + n) * size, kind, channels - n), y)
                at = at - 1 if at < first else first + v.peek_integer(parents + 8 * (at - first))
            v.write(out + (place * channels + n) * size, kind, channels - n, y)


# For the delta rule, a slot holds a token's key, value, decay and rate in float32.
# The state is [rows, heads, key size, value size].


def _stepped(state: Tensor, slot: Tensor) -> Tensor:
    key, value, decay, rate = slot.split([*state.shape[2:], 1, 1], dim=-1)
    decayed = state * decay[..., None]
    change = (value - (decayed * key[..., None]).sum(-2)) * rate
    return (decayed + key[..., None] * change[..., None, :]).to(state.dtype)


def advance_reference(state: Tensor, slots: Tensor) -> None:
    """Update `state` in place with each of `slots` in turn."""
    for slot in slots.unbind(2):
        state.copy_(_stepped(state, slot))


def scan_reference(state: Tensor, slots: Tensor, lineage: Tensor, queries: Tensor) -> Tensor:
    """What each node's query, [rows, width, heads, key size], reads from the state after that node. `state` is kept."""
    width, rows = queries.shape[1], torch.arange(len(state), device=state.device)
    first = slots.shape[2] - width
    for at in range(first):
        state = torch.where((at <= first + lineage[:, 0]).view(-1, 1, 1, 1), _stepped(state, slots[:, :, at]), state)
    states = state.new_empty((width + 1, *state.shape))
    states[0] = state
    for node in range(width):
        states[node + 1] = _stepped(states[lineage[:, node].clamp(min=-1) + 1, rows], slots[:, :, first + node])
    return (states[1:].float() * queries.transpose(0, 1)[..., None]).sum(-2).transpose(0, 1)


def advance(state: Tensor, slots: Tensor) -> bool:
    """Do `advance_reference`. Returns False for operands that the kernel cannot read."""
    rows, heads, depth, _ = state.shape
    return scan(state, slots, None, state.new_empty((rows, 0, heads, depth))) is not None


def scan(state: Tensor, slots: Tensor, lineage: Tensor | None, queries: Tensor) -> Tensor | None:
    """What `scan_reference` gives, or None for operands that the kernel cannot read.

    Without a `lineage` the nodes are a chain, and `state` is advanced past them in place. Such a job writes to two
    tensors, so it must not be captured.
    """
    (rows, heads, depth, columns), width = state.shape, queries.shape[1]
    if not (dense(state, torch.float32) and readable(slots, torch.float32) and dense(queries, torch.float32)):
        return None
    if depth % 4 or (*slots.shape[:2], slots.shape[3]) != (rows, heads, depth + columns + 2):
        return None
    fits = lineage is None or (dense(lineage, torch.int64) and lineage.shape == (rows, width))
    if not fits or queries.shape != (rows, width, heads, depth):
        return None
    out, states = queries.new_empty((rows, width, heads, columns)), 1 if lineage is None else width + 1
    described = map(Described, (out.transpose(1, 2), queries.transpose(1, 2), state, slots))
    operands = *described, None if lineage is None else _described(lineage), rows, heads, columns
    _scan(pieces_for_all(state.numel() * width, 1 << 16), states * depth * VECTOR, *operands)
    return out


@Kernel
def _scan(
    piece: int, pieces: int, scratch: int, out_at: int, queries_at: int, state_at: int, slots_at: int, lineage_at: int,
    rows: int, heads: int, columns: int,
) -> None:  # fmt: skip
    """The columns of a state are independent, so LANES of them at a time are taken through all the steps."""
    queries, _, _, _, width = unpack_descriptor(queries_at)
    out, lineage = v.peek_integer(out_at), v.peek_integer(lineage_at) if lineage_at else 0
    state, state_row, state_head, state_step, depth = unpack_descriptor(state_at)
    slots, slots_row, slots_head, step, count = unpack_descriptor(slots_at)
    blocks, size = (columns + LANES - 1) // LANES, depth * VECTOR
    for at in range(rows * heads * blocks * piece // pieces, rows * heads * blocks * (piece + 1) // pieces):
        row, head, n = at // blocks // heads, at // blocks % heads, at % blocks * LANES
        own, first = state + row * state_row + head * state_head, slots + row * slots_row + head * slots_head
        for k in range(depth):
            v.prefetch(own + state_head + at % blocks * size + k * VECTOR)
            v.store(scratch + k * VECTOR, v.read(own + k * state_step + 4 * n, v.FLOAT32, columns - n))
        parents = lineage + 8 * row * width
        for t in range(count - width + (v.peek_integer(parents) + 1 if lineage else 0)):
            _step(scratch, scratch, first + t * step, first + t * step, depth, columns, n)
        for node in range(width):
            place, slot = (row * width + node) * heads + head, first + (count - width + node) * step
            # A tree keeps a state for each node. A chain updates one state in place.
            source = scratch + max(v.peek_integer(parents + 8 * node) + 1, 0) * size if lineage else scratch
            target = scratch + (node + 1) * size if lineage else scratch
            y = _step(target, source, slot, queries + 4 * place * depth, depth, columns, n)
            v.write(out + 4 * (place * columns + n), v.FLOAT32, columns - n, y)
        for k in range(0 if lineage else depth):
            v.write(own + k * state_step + 4 * n, v.FLOAT32, columns - n, v.load(scratch + k * VECTOR))


@inner
def _step(target: int, source: int, slot: int, query: int, depth: int, columns: int, n: int) -> v.Vector:
    """Write the state after `slot`, and return what `query` reads from it."""
    decay, rate = v.splat(v.peek(slot + 4 * (depth + columns))), v.splat(v.peek(slot + 4 * (depth + columns + 1)))
    value = v.read(slot + 4 * (depth + n), v.FLOAT32, columns - n)
    change = (value - decay * _recall(source, slot, depth)) * rate
    for k in range(depth):
        v.store(target + k * VECTOR, v.fma(v.load(source + k * VECTOR), decay, change * v.splat(v.peek(slot + 4 * k))))
    return _recall(target, query, depth) if query != slot else change


@inner
def _recall(state: int, key: int, depth: int) -> v.Vector:
    a = b = c = d = v.splat(0)  # Four independent sums keep the processor's multipliers busy.
    for k in range(0, depth, 4):
        at, weights = state + k * VECTOR, key + 4 * k
        a = v.fma(v.load(at), v.splat(v.peek(weights)), a)
        b = v.fma(v.load(at + VECTOR), v.splat(v.peek(weights + 4)), b)
        c = v.fma(v.load(at + 2 * VECTOR), v.splat(v.peek(weights + 8)), c)
        d = v.fma(v.load(at + 3 * VECTOR), v.splat(v.peek(weights + 12)), d)
    return (a + b) + (c + d)
