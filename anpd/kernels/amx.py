"""The product on Intel's matrix units (AMX), for bfloat16.

A tile is a register of 16 rows of 64 bytes. `tdpbf16ps` multiplies a tile of weights, which is 32 positions of 16
rows read in place, by a tile of 16 tokens, and adds the results to a tile of sums. Each sum depends only on its own
row and token. Packed tokens are laid out [tile of tokens][pair of positions][token][2].
"""

from llvmlite import ir
from numba.core import cgutils, types

from anpd.jit import inner
from anpd.kernels import simd as v
from anpd.kernels.simd import I64, LANES, VECTOR, Builder, Value, offset

TOKENS = _ROWS = 16
STEP = 64  # One step takes this many bytes of each row of weights.
BLOCK = 2 * _ROWS  # `multiply` takes up to this many rows of weights.
_TILE = _ROWS * STEP  # bytes
_WEIGHTS, _LANES = 4, 6  # Tiles 0 to 3 hold sums. These are the first of two for weights, and of two for tokens.
_BYTE = ir.IntType(8)


class _Tiles:
    """Emits the tile instructions."""

    def __init__(self, b: Builder) -> None:
        self.b = b

    def _emit(self, name: str, *args: Value | int) -> None:
        v.llvm(self.b, f"x86.{name}", ir.VoidType(), *(_BYTE(arg) if isinstance(arg, int) else arg for arg in args))

    def open(self) -> None:
        """Choose palette 1, with eight full tiles. The choice belongs to the thread, and torch's oneDNN changes it."""
        config = bytearray(64)
        config[0], config[16:32:2], config[48:56] = 1, [STEP] * 8, [_ROWS] * 8
        self._emit("ldtilecfg", cgutils.alloca_once_value(self.b, ir.Constant(ir.ArrayType(_BYTE, 64), config)))

    def close(self) -> None:
        self._emit("tilerelease")

    def zero(self, tile: int) -> None:
        self._emit("tilezero", tile)

    def load(self, tile: int, address: Value, step: Value) -> None:
        self._emit("tileloadd64", tile, v.pointer(self.b, address, _BYTE), step)

    def store(self, tile: int, address: Value) -> None:
        self._emit("tilestored64", tile, v.pointer(self.b, address, _BYTE), I64(STEP))

    def dot(self, sums: int, weights: int, tokens: int) -> None:
        self._emit("tdpbf16ps", sums, weights, tokens)


class _GenericTiles(_Tiles):
    """Emits the same arithmetic on tiles in memory, so that any processor can test the rest of this file."""

    def open(self) -> None:
        memory = [cgutils.alloca_once(self.b, ir.ArrayType(v.I32, _TILE // 4)) for _ in range(8)]
        self._at = [self.b.ptrtoint(tile, I64) for tile in memory]

    def close(self) -> None:
        pass

    def zero(self, tile: int) -> None:
        cgutils.memset(self.b, v.pointer(self.b, self._at[tile], _BYTE), I64(_TILE), 0)

    def load(self, tile: int, address: Value, step: Value) -> None:
        with cgutils.for_range(b := self.b, I64(_ROWS)) as row:
            v.copy_bytes(
                b, offset(b, self._at[tile], (row.index, STEP)), offset(b, address, (row.index, step)), I64(STEP)
            )

    def store(self, tile: int, address: Value) -> None:
        v.copy_bytes(self.b, address, self._at[tile], I64(_TILE))

    def dot(self, sums: int, weights: int, tokens: int) -> None:
        with cgutils.for_range(b := self.b, I64(_ROWS)) as row, cgutils.for_range(b, I64(STEP // 4)) as pair:
            w = v.emit_broadcast(b, offset(b, self._at[weights], (row.index, STEP), (pair.index, 4)), 4)
            for part in range(0, STEP, VECTOR):
                x = v.emit_load(b, offset(b, self._at[tokens], (pair.index, STEP), (part, 1)))
                to = offset(b, self._at[sums], (row.index, STEP), (part, 1))
                v.emit_store(b, to, v.dot_bfloat16(b, w, x, v.emit_load(b, to)))


def _emit_square(tiles: _Tiles, panels: int, groups: int, args: list[Value]) -> None:
    """Emit the loop for `panels` tiles of weights by `groups` tiles of tokens."""
    b, (out, w, row_step, steps, x, x_stride, ahead, pace, apart) = tiles.b, args
    grid = [(i, j) for i in range(panels) for j in range(groups)]
    for i, j in grid:
        tiles.zero(2 * j + i)
    with cgutils.for_range(b, steps) as step:
        with cgutils.for_range_slice(b, I64(0), pace, I64(64)) as (line, _):
            for stream in (ahead, b.add(ahead, apart)):
                v.prefetch(b, offset(b, b.add(stream, line), (step.index, pace)))
        for i, j in grid:
            if j == 0:
                tiles.load(_WEIGHTS + i, offset(b, w, (_ROWS * i, row_step), (step.index, STEP)), row_step)
            if i == 0:
                tiles.load(_LANES + j, offset(b, x, (j, x_stride), (step.index, _TILE)), I64(STEP))
            tiles.dot(2 * j + i, _WEIGHTS + i, _LANES + j)
    for i, j in grid:
        tiles.store(2 * j + i, offset(b, out, (2 * j + i, _TILE)))


@v.instruction(types.void(*[v.integer] * 10))
def _multiply_tiles(
    b: Builder, out: Value, w: Value, row_step: Value, steps: Value, panels: Value, x: Value, x_stride: Value,
    groups: Value, ahead: Value, half: Value,
) -> None:  # fmt: skip
    """Write sums [tile of tokens][2 tiles of weights][row][token]. Prefetch twice `half` bytes from `ahead`."""
    tiles = _Tiles(b) if v.HAS_AMX else _GenericTiles(b)
    pairs = b.lshr(b.add(groups, I64(1)), I64(1))
    pace = b.udiv(half, b.mul(pairs, steps))
    tiles.open()
    with cgutils.for_range(b, pairs) as pair:
        first = b.shl(pair.index, I64(1))
        to, lanes = offset(b, out, (first, 2 * _TILE)), offset(b, x, (first, x_stride))
        args = [to, w, row_step, steps, lanes, x_stride, offset(b, ahead, (b.mul(pair.index, steps), pace)), pace, half]
        now = b.select(b.icmp_signed("<", b.add(first, I64(1)), groups), I64(2), I64(1))
        for shape in ((1, 1), (1, 2), (2, 1), (2, 2)):
            with b.if_then(b.and_(b.icmp_signed("==", panels, I64(shape[0])), b.icmp_signed("==", now, I64(shape[1])))):
                _emit_square(tiles, *shape, args)
    tiles.close()


@inner
def pack(packed: int, stride: int, x: int, kind: int, count: int, width: int) -> None:
    row = 2 * width
    for first in range(0, (count + TOKENS - 1) // TOKENS * TOKENS, LANES):
        lanes = packed + first // TOKENS * TOKENS * stride + first % TOKENS * 4
        for at in range(0, (row + STEP - 1) // STEP * STEP, VECTOR):
            square = lanes + at * TOKENS
            for i in range(LANES):
                inside = first + i < count and at < row
                v.store(square + i * STEP, v.read_bytes(x + (first + i) * row + at, row - at) if inside else v.splat(0))
            v.transpose_into(square, STEP, square, STEP)


@inner
def multiply(
    sums: int, work: int, kind: int, w: int, row_step: int, row_bytes: int, rows: int,
    packed: int, stride: int, count: int, ahead: int, ahead_row: int,
) -> None:  # fmt: skip
    steps, panels, groups = (row_bytes + STEP - 1) // STEP, rows // _ROWS, (count + TOKENS - 1) // TOKENS
    _multiply_tiles(work, w, row_step, steps, panels, packed, TOKENS * stride, groups, ahead, rows // 2 * ahead_row)
    for token in range(0, count, LANES):
        for n in range(0, rows, LANES):
            square = work + token // TOKENS * 2 * _TILE + n * STEP + token % TOKENS * 4
            v.transpose_into(sums + (token * BLOCK + n) * 4, BLOCK * 4, square, STEP)
