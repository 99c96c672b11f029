"""The inner loops of matrix multiplication, as vector instructions. Strides are in elements.

The Python code here runs once, at compile time. Python loops are unrolled, and only `emitter.for_range` emits a loop.
"""

import functools

from minigrad.runtime.hardware import REGISTER_COUNT
from minigrad.runtime.simd import Emitter, Index, Value, outlined_intrinsic, vector_intrinsic

# A panel of b has up to PANEL_DEPTH rows of PANEL_VECTORS vectors.
PANEL_DEPTH = 256
PANEL_VECTORS = 4 if REGISTER_COUNT == 32 else 2
# The accumulators of a tile of c. The remaining registers hold one row of the panel and one element of a.
_TILE_VECTORS = 6 * PANEL_VECTORS
# Above this depth, the accumulation loop is long enough to hide the latency of prefetching c.
_PREFETCH_DEPTH_THRESHOLD = 64
# The hardware prefetcher does not predict the jump to the next row.
_PREFETCH_DISTANCE_ROWS = 8

# The epilogue is applied to a finished sum before it is stored.
NO_EPILOGUE = 0
RELU = 1  # relu(sum)
RELU_GRAD = 2  # where(gate <= 0, 0, sum), for a matrix `gate` with the shape of c

type RowMajorMatrix = tuple[Value, Index]  # (pointer, row stride)
type StridedMatrix = tuple[Value, Index, Index]  # (pointer, row stride, column stride)
type PanelSizes = tuple[Index, Index, Index]  # (row count, depth, width)
# ((add the previous c, add the bias), bias, gate, epilogue)
type EpilogueArguments = tuple[tuple[Index, Index], RowMajorMatrix, Value, Index]


@outlined_intrinsic
def pack_panel(emitter: Emitter, panel: RowMajorMatrix, b: RowMajorMatrix, depth: Index, width: Index) -> None:
    """Copy `panel[p, j] = b[p, j]` for `p < depth` and `j < width`."""
    panel_pointer, panel_stride = panel
    b_pointer, b_stride = b
    with emitter.for_range(depth) as p, emitter.for_range(width, emitter.lane_count) as j:
        emitter.prefetch(b_pointer, (p + _PREFETCH_DISTANCE_ROWS) * b_stride + j)
        emitter.store(emitter.load(b_pointer, p * b_stride + j, width - j), panel_pointer, p * panel_stride + j)


@outlined_intrinsic
def pack_panel_transposed(
    emitter: Emitter, panel: RowMajorMatrix, b: RowMajorMatrix, depth: Index, width: Index
) -> None:
    """Copy `panel[p, j] = b[j, p]`, transposing one square of vectors per iteration."""
    panel_pointer, panel_stride = panel
    b_pointer, b_stride = b
    with emitter.for_range(width, emitter.lane_count) as j, emitter.for_range(depth, emitter.lane_count) as p:
        rows = [
            emitter.load(b_pointer, (j + i).minimum(width - 1) * b_stride + p, depth - p)
            for i in range(emitter.lane_count)
        ]
        for i, column in enumerate(emitter.transpose(rows)):
            emitter.store(column, panel_pointer, (p + i) * panel_stride + j)


@vector_intrinsic
def multiply_panel(
    emitter: Emitter,
    c: RowMajorMatrix,
    a: StridedMatrix,
    panel: RowMajorMatrix,
    sizes: PanelSizes,
    epilogue_arguments: EpilogueArguments,
) -> None:
    """Compute `c = a @ panel` and the epilogue, with one specialization for every panel width in vectors."""
    _, _, width = sizes
    for vector_count in range(1, PANEL_VECTORS + 1):
        with emitter.if_between((vector_count - 1) * emitter.lane_count, width, vector_count * emitter.lane_count):
            emit_body = functools.partial(_multiply_tiles, vector_count=vector_count)
            emitter.call_outlined(emit_body, c, a, panel, sizes, epilogue_arguments)


def _multiply_tiles(
    emitter: Emitter,
    c: RowMajorMatrix,
    a: StridedMatrix,
    panel: RowMajorMatrix,
    sizes: PanelSizes,
    epilogue_arguments: EpilogueArguments,
    vector_count: int,
) -> None:
    """Emit `multiply_panel` for a panel of `vector_count` vectors. Shapes: a (m, depth), panel (depth, width)."""
    c_pointer, c_stride = c
    a_pointer, a_row_stride, a_column_stride = a
    panel_pointer, panel_stride = panel
    m, depth, width = sizes
    addend_flags, bias, gate, epilogue = epilogue_arguments
    columns = [index * emitter.lane_count for index in range(vector_count)]
    active_lanes: dict[int, Index | None] = dict.fromkeys(columns)
    active_lanes[columns[-1]] = width - columns[-1]  # only the last vector can be partial
    main_height = min(8, _TILE_VECTORS // vector_count)
    remainder_height = 2 if vector_count == 4 else main_height // 2

    def multiply_tile(first_row: Index, height: int) -> None:
        # A remainder tile that extends past row m − 1 repeats that row.
        rows = [(first_row + i).minimum(m - 1) if height == remainder_height else first_row + i for i in range(height)]
        accumulators = {(i, j): emitter.create_variable() for i in rows for j in columns}
        with emitter.if_between(_PREFETCH_DEPTH_THRESHOLD, depth, PANEL_DEPTH):
            for i, j in accumulators:
                emitter.prefetch(c_pointer, i * c_stride + j, for_write=True)
        with emitter.for_range(depth) as p:
            b_row = {j: emitter.load(panel_pointer, p * panel_stride + j) for j in columns}
            for i in rows:
                a_element = emitter.load_broadcast(a_pointer, i * a_row_stride + p * a_column_stride)
                for j in columns:
                    emitter.accumulate_product(accumulators[i, j], a_element, b_row[j])
        for is_enabled, (pointer, stride) in zip(addend_flags, (c, bias), strict=True):
            with emitter.if_equal(is_enabled, 1):
                for (i, j), accumulator in accumulators.items():
                    value = emitter.read(accumulator)
                    addend = emitter.load(pointer, i * stride + j, active_lanes[j])
                    emitter.write(accumulator, emitter.add(value, addend))
        with emitter.if_equal(epilogue, RELU):
            for accumulator in accumulators.values():
                _apply_relu(emitter, accumulator)
        with emitter.if_equal(epilogue, RELU_GRAD):
            for (i, j), accumulator in accumulators.items():
                _apply_relu_grad(emitter, accumulator, emitter.load(gate, i * c_stride + j, active_lanes[j]))
        # Store after all loads from c, so that a repeated row does not read its own result.
        for (i, j), accumulator in accumulators.items():
            emitter.store(emitter.read(accumulator), c_pointer, i * c_stride + j, active_lanes[j])

    remainder_start = m // main_height * main_height
    with emitter.for_range(remainder_start, main_height) as first_row:
        multiply_tile(first_row, main_height)
    with emitter.for_range(m, remainder_height, start=remainder_start) as first_row:
        multiply_tile(first_row, remainder_height)


def _apply_relu(emitter: Emitter, accumulator: Value) -> None:
    value = emitter.read(accumulator)
    emitter.write(accumulator, emitter.apply_gate(value, value))


def _apply_relu_grad(emitter: Emitter, accumulator: Value, gate: Value) -> None:
    # Adding 0 converts −0 to +0, to match `multiply_no_nan` in the unfused kernel.
    value = emitter.add(emitter.read(accumulator), emitter.vector_type(None))
    emitter.write(accumulator, emitter.apply_gate(value, gate))


@outlined_intrinsic
def sum_weighted_rows(emitter: Emitter, c: Value, a: Value, b: RowMajorMatrix, k: Index, width: Index) -> None:
    """Compute `c = a @ b` for shapes a (k,) and b (k, width). b is read only once, so it is not packed."""
    b_pointer, b_stride = b
    unroll_factor = 4  # independent accumulators hide the latency of the additions
    # The hardware prefetcher tracks a limited number of streams, so use smaller chunks when rows are long.
    chunk_size = (b_stride // 256).select(emitter.make_index(16), emitter.make_index(64))
    with emitter.for_range(k, chunk_size) as start, emitter.for_range(width, emitter.lane_count) as j:
        accumulators = [emitter.create_variable() for _ in range(unroll_factor)]
        stop = k.minimum(start + chunk_size)
        remainder_start = stop // unroll_factor * unroll_factor
        with emitter.for_range(remainder_start, unroll_factor, start=start) as p:
            for i, accumulator in enumerate(accumulators):
                weight = emitter.load_broadcast(a, p + i)
                b_row = emitter.load(b_pointer, (p + i) * b_stride + j, width - j)
                emitter.accumulate_product(accumulator, weight, b_row)
        with emitter.for_range(stop, start=remainder_start) as p:
            weight = emitter.load_broadcast(a, p)
            emitter.accumulate_product(accumulators[0], weight, emitter.load(b_pointer, p * b_stride + j, width - j))
        with emitter.if_between(0, start, 2**62):  # start > 0: add the sum of the previous chunks
            emitter.write(accumulators[0], emitter.add(emitter.read(accumulators[0]), emitter.load(c, j, width - j)))
        sum0, sum1, sum2, sum3 = map(emitter.read, accumulators)
        emitter.store(emitter.add(sum0, emitter.add(sum1, emitter.add(sum2, sum3))), c, j, width - j)


@outlined_intrinsic
def dot_rows(emitter: Emitter, c: Value, a: Value, b: Value, k: Index, width: Index) -> None:
    """Compute `c = b @ a` for shapes a (k,) and b (width, k), with one partial sum per lane and a final reduction."""
    with emitter.for_range(width, emitter.lane_count) as j:
        row_offsets = [(j + i).minimum(width - 1) * k for i in range(emitter.lane_count)]
        accumulators = [emitter.create_variable() for _ in row_offsets]
        with emitter.for_range(k, emitter.lane_count) as p:
            a_vector = emitter.load(a, p, k - p)
            for row_offset, accumulator in zip(row_offsets, accumulators, strict=True):
                emitter.accumulate_product(accumulator, a_vector, emitter.load(b, row_offset + p, k - p))
        partial_sums = [emitter.read(accumulator) for accumulator in accumulators]
        emitter.store(emitter.reduce_rows(partial_sums, emitter.add), c, j, width - j)


@vector_intrinsic
def apply_epilogue(
    emitter: Emitter, c: Value, size: Index, bias: tuple[Value, Index], gate: Value, epilogue: Index
) -> None:
    """Add the bias and apply `epilogue` in place to c, of shape (size,).

    `bias` is `(pointer, stride)`, where the stride is 1 for a vector, 0 for a scalar, and −1 for no bias.
    """
    bias_pointer, bias_stride = bias
    with emitter.for_range(size, emitter.lane_count) as j:
        result = emitter.create_variable()
        emitter.write(result, emitter.load(c, j, size - j))
        with emitter.if_equal(bias_stride, 0):
            emitter.write(result, emitter.add(emitter.read(result), emitter.load_broadcast(bias_pointer, bias_stride)))
        with emitter.if_equal(bias_stride, 1):
            emitter.write(result, emitter.add(emitter.read(result), emitter.load(bias_pointer, j, size - j)))
        with emitter.if_equal(epilogue, RELU):
            _apply_relu(emitter, result)
        with emitter.if_equal(epilogue, RELU_GRAD):
            _apply_relu_grad(emitter, result, emitter.load(gate, j, size - j))
        emitter.store(emitter.read(result), c, j, size - j)
