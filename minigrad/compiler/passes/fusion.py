"""Passes that combine calls: matmul epilogues, elementwise chains, parameter updates and multithreaded stages."""

from collections.abc import Iterator, Sequence
from typing import Any

from minigrad.arrays import Array, get_address, get_base_id
from minigrad.autograd import elementwise
from minigrad.compiler.passes.dataflow import AccessSet, Dataflow, Memory, is_parameter_update, replace_arrays
from minigrad.compiler.passes.memory import eliminate_dead_calls
from minigrad.kernels import copying
from minigrad.kernels.elementwise_loop import get_formula
from minigrad.kernels.gemm import gemm
from minigrad.kernels.gemm_microkernels import NO_EPILOGUE, RELU, RELU_GRAD
from minigrad.kernels.matmul import GemmArguments
from minigrad.runtime.fused_calls import BLOCK_SIZE, ScratchBuffer, merge_calls, partition_chain, run_chain
from minigrad.runtime.launch import Call
from minigrad.runtime.threads import partition_elements

# Each call is compared with all the others in its group, so the analysis is quadratic in this limit.
MAX_CALLS_PER_GROUP = 32


def _get_op_class(function: Any) -> type[elementwise.Elementwise]:
    return function.op_class


# The elementwise formulas that a matmul can compute in its epilogue.
_ADD_FORMULA = _get_op_class(elementwise.add).value
_RELU_FORMULA = _get_op_class(elementwise.relu).value
(_RELU_DERIVATIVE,) = _get_op_class(elementwise.relu).derivatives


# Matmul epilogues


def fuse_matmul_epilogues(calls: Sequence[Call], memory: Memory) -> Sequence[Call]:
    """Fuse each matmul with the only consumer of its result, which then runs while the sums are still in registers.

    The fused call takes the consumer's index, so it can be fused again with the next consumer.
    """
    dataflow = Dataflow(calls, memory)
    calls_by_index = dict(enumerate(calls))
    has_dead_broadcasts = False
    for index in range(len(calls)):
        call = calls_by_index[index]
        if call.kernel is not gemm:
            continue
        product = GemmArguments(*call.arguments)
        use_indices = dataflow.use_indices[get_base_id(product.c)]
        is_producer = memory.is_temporary(get_base_id(product.c)) and dataflow.find_producer(product.c) == index
        if not is_producer or len(use_indices) != 2:
            continue
        consumer_index = use_indices[1]
        consumer = calls_by_index[consumer_index]
        fused_product = _fuse_consumer(product, consumer, memory)
        if fused_product is None:
            continue
        if product.is_bias_free and not fused_product.is_bias_free:
            bias = _find_broadcast_bias(fused_product, calls, dataflow, consumer_index)
            if bias is not None:
                fused_product = fused_product._replace(bias=bias)
                has_dead_broadcasts = True
        operands = (product.a, product.b, product.bias)
        if not any(dataflow.is_written_between(operand, index, consumer_index) for operand in operands):
            del calls_by_index[index]
            calls_by_index[consumer_index] = call._replace(
                arguments=tuple(fused_product), recorded_index=consumer.recorded_index
            )
    new_calls = list(calls_by_index.values())
    return eliminate_dead_calls(new_calls, memory) if has_dead_broadcasts else new_calls


def _fuse_consumer(product: GemmArguments, consumer: Call, memory: Memory) -> GemmArguments | None:
    """Return the matmul that also does the work of `consumer`, or None if there is none."""
    c = product.c
    if product.epilogue != NO_EPILOGUE:
        return None
    transposed_out = copying.find_transpose_output(consumer, c, product.batch_count)
    if transposed_out is not None:
        can_transpose = product.is_bias_free and memory.is_full_buffer(transposed_out)
        return _transpose_product(product, transposed_out) if can_transpose else None
    formula = get_formula(consumer.kernel)
    if formula is not _ADD_FORMULA and formula is not _RELU_FORMULA and formula is not _RELU_DERIVATIVE:
        return None
    out, *operands = consumer.arguments
    if (out.size, out.dtype) != (c.size, c.dtype):
        return None
    if formula is _ADD_FORMULA and get_base_id(operands[0]) != get_base_id(c):
        operands.reverse()
    first_operand, *other_operands = operands
    if get_base_id(first_operand) != get_base_id(c) or first_operand.size != c.size:
        return None
    if not all(operand.flags.writeable for operand in other_operands):
        return None
    product = product._replace(c=out.reshape(c.shape))
    if formula is _RELU_FORMULA:
        return product._replace(epilogue=RELU)
    if not product.is_bias_free:
        return None
    (second_operand,) = other_operands
    if formula is _RELU_DERIVATIVE:
        return product._replace(epilogue=RELU_GRAD, gate=second_operand) if second_operand.size == c.size else None
    # The addend is a matrix or a row. A scalar counts as a row if `c` has one column.
    is_supported_addend = second_operand.size in (c.size, c.shape[1])
    return product._replace(bias=second_operand.reshape(-1)) if is_supported_addend else None


def _transpose_product(product: GemmArguments, out: Array) -> GemmArguments:
    """Return the matmul that writes the transposed result to `out`, using (a·b)ᵀ = bᵀ·aᵀ."""
    m, n = product.shape
    return product._replace(
        c=out.reshape(product.batch_count * n, m),
        a=product.b,
        b=product.a,
        transpose_a=not product.transpose_b,
        transpose_b=not product.transpose_a,
        column_stop=m,
    )


def _find_broadcast_bias(
    product: GemmArguments, calls: Sequence[Call], dataflow: Dataflow, use_index: int
) -> Array | None:
    """Return the row from which the addend of `product` was broadcast, if it is unchanged at `use_index`."""
    producer_index = dataflow.find_producer(product.bias)
    if producer_index is None:
        return None
    bias = copying.find_broadcast_row(calls[producer_index], product.column_stop)
    if bias is None or dataflow.is_written_between(bias, producer_index, use_index):
        return None
    return bias


# Elementwise chains


def fuse_elementwise_chains(calls: Sequence[Call], memory: Memory) -> Sequence[Call]:
    """Run consecutive, dependent elementwise calls of equal size in blocks, so that intermediates stay in the cache."""
    ranges = list(_find_chain_ranges(calls))
    if len(ranges) == len(calls):
        return calls
    dataflow = Dataflow(calls, memory)
    new_calls = []
    for start, stop in ranges:
        chain_calls = calls[start:stop]
        first_call = chain_calls[0]
        if len(chain_calls) == 1:
            new_calls.append(first_call)
            continue
        arguments = (_get_elementwise_size(first_call), *_assign_scratch_buffers(chain_calls, start, dataflow))
        cost = sum(call.cost for call in chain_calls)
        new_calls.append(
            Call(run_chain, arguments, partitioner=partition_chain, cost=cost, recorded_index=first_call.recorded_index)
        )
    return new_calls


def _get_elementwise_size(call: Call) -> int:
    """Return the element count of an elementwise call, or 0 for any other call."""
    return call.arguments[0].size if call.partitioner is partition_elements else 0


def _find_chain_ranges(calls: Sequence[Call]) -> Iterator[tuple[int, int]]:
    """Partition `calls` into `(start, stop)` ranges, each of which is one chain or a single call."""
    start = 0
    for index in range(1, len(calls)):
        if not _can_extend_chain(calls[start:index], calls[index]):
            yield start, index
            start = index
    if calls:
        yield start, len(calls)


def _can_extend_chain(chain_calls: Sequence[Call], call: Call) -> bool:
    """Return whether `call` depends on `chain_calls`, and only through elements with the same index."""
    size = _get_elementwise_size(call)
    if size <= BLOCK_SIZE or size != _get_elementwise_size(chain_calls[0]) or len(chain_calls) >= MAX_CALLS_PER_GROUP:
        return False
    conflicts = list(AccessSet(*chain_calls).find_conflicts(AccessSet(call)))
    if not conflicts:
        return False
    return all((get_address(a), a.shape, a.itemsize) == (get_address(b), b.shape, b.itemsize) for a, b in conflicts)


def _assign_scratch_buffers(chain_calls: Sequence[Call], start: int, dataflow: Dataflow) -> Iterator[Call]:
    """Replace each temporary that only the chain uses by a scratch block, which is reused after its last use."""
    memory = dataflow.memory
    live_blocks: dict[int, ScratchBuffer] = {}  # by allocation id
    free_blocks: list[ScratchBuffer] = []

    def acquire_block(array: Array) -> ScratchBuffer:
        for index in reversed(range(len(free_blocks))):
            if free_blocks[index].dtype == array.dtype:
                return free_blocks.pop(index)
        return ScratchBuffer(len(live_blocks) + len(free_blocks), array.dtype)

    def replace_temporary(array: Array) -> Array | ScratchBuffer:
        allocation_id = get_base_id(array)
        if allocation_id not in live_blocks:
            use_indices = dataflow.use_indices[allocation_id]
            is_local = start <= use_indices[0] and use_indices[-1] < start + len(chain_calls)
            if not (is_local and memory.is_temporary(allocation_id) and memory.is_full_buffer(array)):
                return array
            live_blocks[allocation_id] = acquire_block(array)
        return live_blocks[allocation_id]

    for index, call in enumerate(chain_calls, start):
        yield replace_arrays(call, replace_temporary)
        for allocation_id in list(live_blocks):
            if dataflow.use_indices[allocation_id][-1] == index:
                free_blocks.append(live_blocks.pop(allocation_id))


# Groups of calls


def merge_parameter_updates(calls: Sequence[Call], memory: Memory) -> list[Call]:
    """Merge consecutive, independent parameter updates into one call."""
    groups: list[list[Call]] = []
    for call in calls:
        if groups and _can_extend_update_group(groups[-1], call):
            groups[-1].append(call)
        else:
            groups.append([call])
    return list(map(merge_calls, groups))


def _can_extend_update_group(group: Sequence[Call], call: Call) -> bool:
    if not (_ends_with_update(call) and len(group) < MAX_CALLS_PER_GROUP and _ends_with_update(group[0])):
        return False
    return not any(AccessSet(*group).find_conflicts(AccessSet(call)))


def _ends_with_update(call: Call) -> bool:
    return is_parameter_update(call.arguments[-1] if call.kernel is run_chain else call)


def merge_thread_stages(calls: Sequence[Call], thread_count: int) -> list[Call]:
    """Merge calls into stages, so that threads synchronize only where one depends on the work of another.

    A forward pass that is partitioned by rows needs no synchronization.
    """
    stages: list[list[Call]] = []
    stage_accesses: list[AccessSet] = []  # for each thread, in the last stage
    for call in calls:
        call_accesses = [
            AccessSet(call._replace(arguments=arguments)) for arguments in call.partition_arguments(thread_count)
        ]
        can_extend = (
            stages and len(stages[-1]) < MAX_CALLS_PER_GROUP and not (call.may_raise or stages[-1][0].may_raise)
        )
        if not can_extend or _has_cross_thread_conflict(call_accesses, stage_accesses):
            stages.append([])
            stage_accesses = [AccessSet() for _ in range(thread_count)]
        stages[-1].append(call)
        for thread_accesses, new_accesses in zip(stage_accesses, call_accesses, strict=False):
            thread_accesses.update(new_accesses)
    return list(map(merge_calls, stages))


def _has_cross_thread_conflict(call_accesses: Sequence[AccessSet], stage_accesses: Sequence[AccessSet]) -> bool:
    return any(
        any(new_accesses.find_conflicts(old_accesses))
        for new_thread, new_accesses in enumerate(call_accesses)
        for old_thread, old_accesses in enumerate(stage_accesses)
        if new_thread != old_thread
    )
