"""The MPI jobs of test_sync_replicas.py: `mpiexec -n 3 python mpi_jobs.py NAME`. On success, rank 0 prints "done"."""

import sys
import time
from pathlib import Path

import numpy as np
import pytest
from mpi4py import MPI

import minigrad as mg
from minigrad import explain, nn, optim
from tests.helpers import assert_same_state, fit_model, make_blobs, make_leaf, make_small_mlp

WORLD = MPI.COMM_WORLD
RANK = WORLD.rank


def build_replica(optimizer_type=optim.Adam, **options):
    """Return a model with different initial weights on each rank, and its `SyncReplicas` optimizer."""
    model = make_small_mlp(seed=RANK, **options)
    return model, optim.SyncReplicas(optimizer_type(model.parameters(), lr=0.05))


def assert_all_equal(value):
    for other_value in WORLD.allgather(value.state_dict() if isinstance(value, nn.Module) else value):
        assert_same_state(value, other_value)


def compare_with_single_process():
    # A batch of 16 rows has shards of 5, 5 and 6. The last batch has 2 rows, so one shard is empty.
    options = {
        "sample_weight": np.arange(50) % 4,
        "clip_norm": 0.5,
        "validation": make_blobs(20, seed=1),
        "patience": 2,
    }
    for optimizer_type in (optim.Adam, optim.NAG, optim.FTRL, optim.Prodigy, optim.find_rule("averaged+sam+muon")):
        model, optimizer = build_replica(optimizer_type)
        reference_model = make_small_mlp()
        history = fit_model(model, optimizer=optimizer, epochs=6, **options)
        expected_history = fit_model(
            reference_model, optimizer=optimizer_type(reference_model.parameters(), lr=0.05), epochs=6, **options
        )
        assert_same_state(model, reference_model, atol=1e-9)
        np.testing.assert_allclose(
            history.loss + history.val_loss, expected_history.loss + expected_history.val_loss, rtol=1e-9
        )
        assert_all_equal(model)

    model, optimizer = build_replica()
    reference_model = make_small_mlp()
    X, y = make_blobs(48)
    reference_optimizer = optim.Adam(reference_model.parameters(), lr=0.05)
    for _ in range(5):
        for current_model, current_optimizer, row_slice in (
            (model, optimizer, slice(RANK, None, 3)),
            (reference_model, reference_optimizer, slice(None)),
        ):
            current_optimizer.zero_grad()
            nn.cross_entropy(current_model(X[row_slice]), y[row_slice]).backward()
            current_optimizer.step()
    assert_same_state(model, reference_model, atol=1e-9)
    assert_same_state(optimizer, reference_optimizer, atol=1e-9)
    assert explain.trace_step(model, X, y, loss=nn.cross_entropy, optimizer=optimizer).update().equations

    # Every gradient and loss of a line search is the mean over the ranks.
    model, optimizer = build_replica(optim.LBFGS)
    reference_model = make_small_mlp()
    for current_model, current_optimizer, row_slice in (
        (model, optimizer, slice(RANK, None, 3)),
        (reference_model, optim.LBFGS(reference_model.parameters(), 0.05), ...),
    ):

        def compute_gradients(current_model=current_model, row_slice=row_slice):
            loss = nn.cross_entropy(current_model(X[row_slice]), y[row_slice])
            loss.backward()
            return loss

        current_optimizer.max_iter = 4
        current_optimizer.step(compute_gradients)
    assert_same_state(model, reference_model, atol=1e-9)
    with pytest.raises(TypeError, match="SyncReplicas must be outermost"):
        optim.SAM(optimizer)

    # A gradient that exists on only one rank counts as 0 on the others. A parameter with no gradient is not updated.
    used_parameter = make_leaf([1.0])
    unused_parameter = make_leaf([1.0])
    optimizer = optim.SyncReplicas(optim.SGD([used_parameter, unused_parameter], lr=1, weight_decay=0.5))
    used_parameter.grad = np.array([3.0]) if RANK == 1 else None
    optimizer.step()
    assert (used_parameter.item(), unused_parameter.item()) == (-0.5, 1)

    model, optimizer = build_replica(dropout=0.3, norm="batch")
    history = fit_model(
        model, optimizer=optimizer, seed=None, epochs=9, callback=lambda history: RANK == 2 and len(history.loss) == 3
    )
    assert len(history.loss) == 3
    assert_all_equal(model)


def check_checkpoints():
    if RANK:
        mg.io.storage.read_file = mg.io.storage.write_file = lambda *_: pytest.fail(
            "only rank 0 may access the checkpoint"
        )
    expected_model, optimizer = build_replica(dropout=0.2)
    path = Path(f"rank{RANK}.safetensors")
    fit_model(expected_model, optimizer=optimizer, epochs=4, progress=True)
    for epochs in (2, 4):
        model, optimizer = build_replica(dropout=0.2)
        fit_model(model, optimizer=optimizer, epochs=epochs, checkpoint=path, resume=True)
    assert_same_state(model, expected_model)
    assert path.exists() == (RANK == 0)

    def build_and_fit(**options):
        """Train with a callback. On resume, every rank must restore its overrides and the best weights."""
        model, optimizer = build_replica(dropout=0.2)

        def apply_changes(history):
            if len(history.loss) == 1:
                model[0].weight.requires_grad = False
                model[2].p = 0.5
                optimizer.lr = 0.9

        options |= {"validation": make_blobs(20, seed=1), "patience": 9, "callback": apply_changes}
        return model, fit_model(model, optimizer=optimizer, **options)

    options = {"checkpoint": None if RANK else "changed.safetensors"}
    build_and_fit(epochs=7, **options)
    model, history = build_and_fit(epochs=8, resume=RANK == 0, **options)
    expected_model, expected_history = build_and_fit(epochs=8)
    assert history == expected_history
    assert history.best_epoch < 7
    assert_same_state(model, expected_model)


def check_backup_workers():
    """Rank 2 sends its first gradient, which is 1e9, only after 20 steps, so it must be dropped as stale."""
    w = make_leaf(np.full(100_000, float(RANK)))  # Too large for MPI to buffer.
    optimizer = optim.SyncReplicas(optim.SGD([w], lr=1), replicas_to_aggregate=2)
    for step in range(40):
        w.grad = np.ones(w.size)
        if RANK == 2 and step == 0:
            w.grad *= 1e9
            while not Path("20 steps").exists():
                time.sleep(0.01)
        if RANK == 0 and step == 20:
            Path("20 steps").touch()
            while not Path("delivered").exists():
                WORLD.iprobe()  # Some transports advance a large send only during an MPI call by the sender.
                time.sleep(0.01)
        optimizer.step()
        if RANK == 2:
            Path("delivered").touch()
    assert_all_equal({"w": w.data, "dropped": optimizer.dropped})
    assert (optimizer.steps, set(w.data)) == (40, {-40})
    assert optimizer.dropped > 0


def check_errors():
    model = make_small_mlp()
    with pytest.raises(ValueError, match="at most the number of ranks, 3, got 4"):
        optim.SyncReplicas(optim.SGD(model.parameters()), 4)
    with pytest.raises(ValueError, match="same replicas_to_aggregate and parameters"):
        optim.SyncReplicas(optim.SGD([make_leaf(np.ones(1 + RANK))]))
    with pytest.raises(ValueError, match="manual training loop"):
        fit_model(model, optimizer=optim.SyncReplicas(optim.SGD(model.parameters()), 2))
    model, optimizer = build_replica()
    with pytest.raises(ValueError, match="same data"):
        fit_model(model, make_blobs(seed=RANK), optimizer=optimizer)
    with pytest.raises(mg.CompileError, match="SyncReplicas"):
        fit_model(model, optimizer=optimizer, compile=True)
    with pytest.raises(mg.CompileError, match="SyncReplicas"):
        mg.compile(lambda: optimizer.step())()
    # An error is raised on every rank. If the script catches it, the ranks can continue together.
    with pytest.raises(ZeroDivisionError if RANK == 1 else optim.RankError):
        fit_model(model, optimizer=optimizer, callback=lambda _: 1 / (RANK != 1))
    fit_model(model, optimizer=optimizer)
    assert_all_equal(model)


def create_many_communicators():
    """Exceed MPICH's limit of 2,048 communicators, released at different times per rank, some in reference cycles."""
    w = make_leaf([0.0])
    live_optimizers = []
    for iteration in range(2200):
        optimizer = optim.SyncReplicas(optim.SGD([w], lr=1), 2 if iteration % 100 == 0 else None)
        live_optimizers = [*live_optimizers, optimizer][-1 - RANK :]
        optimizer.cycle = optimizer if iteration % 2 else None
        optimizer.weight_decay = 1
        w.grad = np.full(1, iteration, float)
        optimizer.step()
    assert (w.item(), optimizer.weight_decay) == (-2199, 1)


def fit_with_loss(loss_on_rank_1):
    model, optimizer = build_replica()
    fit_model(model, optimizer=optimizer, loss=loss_on_rank_1 if RANK == 1 else nn.cross_entropy)


def raise_in_fit():
    fit_with_loss(lambda *_: 1 / 0)


def diverge_in_fit():
    fit_with_loss(lambda logits, y: nn.cross_entropy(logits, y) * np.inf)


def run_manual_loop(inject_fault, rank=1, replicas_to_aggregate=None):
    """Take 10 steps. At step 3, the gradient on `rank` is the result of calling `inject_fault`."""
    w = make_leaf([0.0])
    optimizer = optim.SyncReplicas(optim.SGD([w]), replicas_to_aggregate)
    for step in range(10):
        w.grad = np.array([inject_fault() if (RANK, step) == (rank, 3) else 1.0])
        optimizer.step()


def raise_in_manual_loop():
    run_manual_loop(lambda: 1 / 0)


def diverge_in_manual_loop():
    run_manual_loop(lambda: np.nan)


def exit_one_rank():
    run_manual_loop(sys.exit)


def exit_coordinator():
    run_manual_loop(sys.exit, rank=0, replicas_to_aggregate=2)


def exit_workers():
    run_manual_loop(sys.exit, rank=RANK or None, replicas_to_aggregate=2)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    if RANK == 0:
        print("done")
