"""Each pass in isolation, and all passes on random programs. Results must be bitwise identical to eager ones."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import minigrad as mg
from minigrad import nn, optim
from minigrad.arrays import get_base_id
from minigrad.compiler import passes, replay
from minigrad.compiler.passes.dataflow import Memory, collect_arrays
from minigrad.compiler.passes.fusion import fuse_elementwise_chains, fuse_matmul_epilogues, merge_thread_stages
from minigrad.compiler.passes.memory import clear_only_used_rows, elide_copies, eliminate_dead_calls, reuse_buffers
from minigrad.compiler.recorder import StepRecorder
from minigrad.kernels.copying import copy_flat
from minigrad.kernels.gemm import gemm
from minigrad.kernels.indexing import scatter_add, scatter_add_incremental
from minigrad.runtime import fused_calls
from minigrad.runtime.launch import record_launches
from minigrad.runtime.program import Program
from tests.compiler.helpers import get_cache_entries, keep_eager
from tests.helpers import assert_same_state, make_leaf

CLEANUP_PASSES = (eliminate_dead_calls, elide_copies)
MATMUL_PASSES = (*CLEANUP_PASSES, fuse_matmul_epilogues)
CHAIN_PASSES = (*CLEANUP_PASSES, fuse_elementwise_chains)


def sample_normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)


def run_passes(selected_passes, function):
    """Record `function`, apply `selected_passes`, assert that the result equals the eager one, and return the calls."""
    expected = np.array(function()._array)
    recorder = StepRecorder(is_guarded=False)
    with record_launches(recorder) as calls:
        result = function()._array
    memory = Memory(recorder.buffers, {get_base_id(result)})
    for run_pass in selected_passes:
        calls = run_pass(calls, memory)
    Program(calls).run(2)
    assert result.tobytes() == expected.tobytes()
    return calls


def get_kernels(calls):
    return [call.kernel for call in calls]


def compute_gradient(y, x):
    with mg.no_grad():
        return mg.grad(y, x, sample_normal(*y.shape, dtype=y.dtype))


def test_eliminate_dead_calls_removes_unused_result():
    x = mg.tensor(sample_normal(5))
    assert len(run_passes([eliminate_dead_calls], lambda: (x.exp().sum(), x.sin())[1])) == 1


def test_eliminate_dead_calls_keeps_only_operands_read_by_derivative():
    x = make_leaf(sample_normal(5))
    # The exp and the derivative remain, and the forward multiplication is removed.
    assert len(run_passes(CLEANUP_PASSES, lambda: compute_gradient(x * x.detach().exp(), x))) == 2


def test_elide_copies_removes_copy_unless_source_is_written():
    w = make_leaf(sample_normal(5))

    def negate_weight_before_use():
        y = w.sin()
        with mg.no_grad():
            w.__imul__(-1)
            grad = compute_gradient(y, w)
            w.__imul__(-1)
        return grad

    assert copy_flat not in get_kernels(run_passes(CLEANUP_PASSES, lambda: compute_gradient(w.sin(), w)))
    assert run_passes(CLEANUP_PASSES, negate_weight_before_use)[0].kernel is copy_flat


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("sizes", [(9, 7, 21), (1, 30, 19), (40, 30, 2), (40, 30, 1), (3, 1, 70), (7, 600, 5)])
def test_matmul_fuses_bias_relu_and_relu_derivative(sizes, dtype):
    m, k, n = sizes
    x, w, b, v = (make_leaf(sample_normal(*shape, dtype=dtype)) for shape in [(m, k), (k, n), (n,), (n, 3)])
    x.data[0, 0] = np.nan
    assert get_kernels(run_passes(MATMUL_PASSES, lambda: (x @ w + b).relu())) == [gemm]
    assert get_kernels(run_passes(MATMUL_PASSES, lambda: b + x @ w)) == [gemm]
    assert get_kernels(run_passes(MATMUL_PASSES, lambda: x @ w + x @ w)) == [gemm] * 2
    assert get_kernels(run_passes(MATMUL_PASSES, lambda: compute_gradient((x @ w + b).relu() @ v, w))) == [gemm] * 3


@pytest.mark.parametrize("batch_shape", [(), (3,)])
def test_matmul_fuses_transpose(batch_shape):
    a = mg.tensor(sample_normal(*batch_shape, 9, 7))
    b = mg.tensor(sample_normal(*batch_shape, 7, 21))
    assert get_kernels(run_passes(MATMUL_PASSES, lambda: (a @ b).mT.reshape(-1))) == [gemm]


def test_matmul_is_not_fused_with_two_consumers_or_modified_operand():
    x = mg.tensor(sample_normal(4, 4))
    w = mg.tensor(sample_normal(4, 4, seed=1))

    def read_product_twice():
        y = x @ w
        return y.relu() * y

    def negate_weight_before_use():
        y = x @ w
        w.__imul__(-1)
        y = y.relu()
        w.__imul__(-1)
        return y

    assert len(run_passes(MATMUL_PASSES, read_product_twice)) == 3
    with mg.no_grad():
        assert run_passes(MATMUL_PASSES, negate_weight_before_use)[0].kernel is gemm


def test_manual_affine_layer_optimizes_to_same_kernels_as_linear():
    layer = nn.Linear(7, 21)
    x = mg.tensor(sample_normal(9, 7))
    manual_calls = run_passes(
        passes.PASSES, lambda: compute_gradient((x @ layer.weight.T + layer.bias).relu(), layer.weight)
    )
    layer_calls = run_passes(passes.PASSES, lambda: compute_gradient(layer(x).relu(), layer.weight))
    assert get_kernels(manual_calls) == get_kernels(layer_calls)


@pytest.mark.parametrize("size", [fused_calls.BLOCK_SIZE + 1, 3 * fused_calls.BLOCK_SIZE, 10_007])
def test_elementwise_chain_stores_intermediates_in_scratch_blocks(size):
    x = mg.tensor(sample_normal(size))
    (call,) = run_passes(CHAIN_PASSES, lambda: ((x * x + 1).sqrt() - x).tanh().astype(np.float64))
    assert call.kernel is fused_calls.run_chain
    assert len({get_base_id(array) for array in collect_arrays(call.arguments) if array.ndim}) == 2
    assert len(fused_calls.allocate_scratch_buffers(call.arguments[1:])) == 2
    result = call.arguments[-1].arguments[0]
    expected = result.copy()
    result[:] = 0
    fused_calls.run_chain(*call.arguments)
    assert_array_equal(result, expected)


def test_elementwise_chain_ends_at_cross_element_dependency():
    x = mg.tensor(sample_normal(10_000))

    def multiply_neighbors():
        y = x.exp()
        return y[1:] * y[:-1]

    assert fused_calls.run_chain not in get_kernels(run_passes(CHAIN_PASSES, multiply_neighbors))

    def shift_elements():
        w.data[1:] = (w.data[:-1] * 2).copy()

    w = mg.tensor(sample_normal(10_000))
    mg.compile(shift_elements)()
    assert_array_equal(w.data[1:], 2 * sample_normal(10_000)[:-1])


def test_reuse_buffers_bounds_buffer_count():
    x = mg.tensor(sample_normal(8, 8))

    def run_deep_network():
        y = x
        for _ in range(20):
            y = (y @ x).tanh()
        return y

    calls = run_passes([reuse_buffers], run_deep_network)
    assert len({get_base_id(array) for call in calls for array in collect_arrays(call.arguments) if array.size}) == 4


def test_embedding_gradient_clears_only_used_rows():
    embedding = nn.Embedding(1000, 3)
    calls = run_passes(
        [*CLEANUP_PASSES, clear_only_used_rows],
        lambda: compute_gradient(embedding(np.array([5, 5, 9])), embedding.weight),
    )
    assert scatter_add_incremental in get_kernels(calls)
    assert scatter_add not in get_kernels(calls)

    def step(indices, modifies_grad):
        embedding.zero_grad()
        embedding(indices).sum().backward()
        if modifies_grad:
            embedding.weight.grad += 1

    compiled_step = mg.compile(step)
    for modifies_grad in (False, True):
        for indices in np.random.default_rng(0).integers(1000, size=(5, 4)):
            compiled_step(indices, modifies_grad)
            assert_array_equal(embedding.weight.grad[:, 0], np.bincount(indices, minlength=1000) + modifies_grad)
            embedding.weight.grad[:] = np.nan


def record_training_step(sizes, batch_size):
    model = nn.MLP(sizes)
    optimizer = optim.Adam(model.parameters())

    @mg.compile
    def step(x):
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    step(sample_normal(batch_size, sizes[0]))
    return get_cache_entries(step)[0].replay


def test_parameter_updates_merge_into_one_call():
    last_call = record_training_step([3, 4, 5, 2], 6).optimized_calls[-1]
    assert last_call.kernel is fused_calls.run_sequence
    assert get_kernels(last_call.arguments) == [optim.Adam.kernel] * 6


def test_forward_pass_needs_no_thread_synchronization():
    calls = [call for call in record_training_step([40, 128, 128, 128, 64], 256).optimized_calls if call.kernel is gemm]
    (forward_stage,) = merge_thread_stages(calls[:3], 2)
    backward_stages = merge_thread_stages(calls[3:], 2)
    assert get_kernels(forward_stage.arguments) == [gemm] * 3
    assert len(backward_stages) > 1


# Every value is a square matrix, so any instruction can follow any other.
OPS = [
    lambda a, b, row: a + b,
    lambda a, b, row: a * b,
    lambda a, b, row: a + row,
    lambda a, b, row: a + b[:, :1],
    lambda a, b, row: a.relu(),
    lambda a, b, row: a.tanh(),
    lambda a, b, row: a @ b,
    lambda a, b, row: (a @ b + row).relu(),
    lambda a, b, row: a @ b.T + a,
    lambda a, b, row: (a.T @ b).T,
    lambda a, b, row: a[::-1],
    lambda a, b, row: mg.where(a > b, a, 0.5),
    lambda a, b, row: a.softmax() - b.mean(0),
    lambda a, b, row: a[b.argmax(axis=1)],
    lambda a, b, row: a.detach(),
]
ACTIONS = ["backward", "grad", "step", "zero_grad", "in place", "gradient step", "shift"]
instructions = st.tuples(st.sampled_from([*range(len(OPS)), *ACTIONS]), st.integers(0, 50), st.integers(0, 50))


def run_program(program, size, decorate):
    weights = [make_leaf(sample_normal(size, size, seed=seed) / size**0.5, np.float32) for seed in range(2)]
    row = make_leaf(sample_normal(size))
    optimizer = optim.Adam([*weights, row], lr=0.01)

    def step(x):
        values = [*weights, mg.tensor(x)]
        for instruction, first_operand, second_operand in program:
            a = values[-1 - first_operand % min(3, len(values))]
            b = values[second_operand % len(values)]
            w = weights[second_operand % 2]
            if instruction not in ACTIONS:
                values.append(OPS[instruction](a, b, row))
            elif instruction == "backward":
                (a * w).tanh().mean().backward()
            elif instruction == "grad":
                values.append(mg.grad((a * w).tanh().sum(), w))
            elif instruction in ("step", "zero_grad"):
                getattr(optimizer, instruction)()
            elif instruction == "in place":
                with mg.no_grad():
                    w += 0.1 * a.tanh()
            elif instruction == "shift":
                w.data[1:] = w.data[:-1]
            elif w.grad is not None:
                w.data -= 0.125 * w.grad
        return values[-1] * 1

    step = decorate(step)
    results = np.stack([step(sample_normal(size, size, seed=seed) / size**0.5).data for seed in range(2, 7)])
    parameter_states = {i: {"w": w.data, "g": w.grad} for i, w in enumerate(optimizer.parameters())}
    return {"results": results, "optimizer": optimizer, **parameter_states}


@pytest.mark.slow
@settings(max_examples=120)
@given(st.lists(instructions, min_size=3, max_size=16), st.sampled_from([5, 50, 131]), st.integers(1, 3))
def test_random_programs_match_eager_bitwise_for_any_thread_count(program, size, thread_count):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(replay, "THREAD_COUNT", thread_count)
        patch.setattr(replay, "MIN_COST_PER_THREAD", 1)
        patch.setattr(
            "minigrad.runtime.autotuner.ThreadAutotuner.plan_run",
            lambda tuner, step_count: (tuner.max_thread_count, step_count),
        )
        assert_same_state(run_program(program, size, mg.compile), run_program(program, size, keep_eager))
