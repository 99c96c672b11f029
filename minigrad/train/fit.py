"""`fit`: validate the arguments, choose compiled or eager execution, run the epochs, and finalize the run."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import numpy as np
from numpy.typing import ArrayLike

from minigrad import nn, seeding
from minigrad.autograd.grad_mode import enable_grad
from minigrad.interrupts import InterruptGuard, defer_interrupts
from minigrad.io.files import FilePath
from minigrad.monitor.monitor import Monitor
from minigrad.optim import Optimizer
from minigrad.optim.clipping import MAX_NORM_RANGE
from minigrad.runtime import thread_pool
from minigrad.train.checkpoint import Checkpointer
from minigrad.train.data import prepare_training_data, prepare_validation_data
from minigrad.train.executors import find_eager_reason
from minigrad.train.history import DivergenceError, History
from minigrad.train.objective import Loss, Objective, get_training_dtype
from minigrad.train.process_group import ProcessGroup
from minigrad.train.serialization import RESERVED_PREFIX, get_external_parameters
from minigrad.train.trainer import Metric, ProgressCallback, Trainer
from minigrad.validation import FLAG, check_integer


def fit(
    model: nn.Module,
    X: ArrayLike,
    y: ArrayLike,
    *,
    loss: Loss,
    optimizer: Optimizer,
    epochs: int,
    batch_size: int | None = 32,
    shuffle: bool = True,
    seed: int | None = 0,
    sample_weight: ArrayLike | None = None,
    validation: tuple[ArrayLike, ArrayLike] | tuple[ArrayLike, ArrayLike, ArrayLike | None] | None = None,
    patience: int | None = None,
    clip_norm: float | None = None,
    callback: Callable[[History], object] | None = None,
    checkpoint: FilePath | None = None,
    resume: bool = False,
    compile: bool | None = None,
    progress: bool | None = None,
    monitor: bool = False,
    metrics: Mapping[str, Metric] | None = None,
) -> History:
    """Train `model` on `X` and `y`, with the same result as the equivalent manual training loop.

    Training continues from the current state of the model and the optimizer. It runs in training mode, and leaves the
    model in evaluation mode. If the optimizer has separate evaluation weights, such as an average, those are validated
    and left in the model.

    The final weights depend on how the run ends. In every case a checkpoint holds the last completed epoch.

    | The run ends by | The model has | With `patience` |
    |---|---|---|
    | Its last epoch, `patience`, or a callback that returns True or raises | The last weights | The best weights |
    | An error during an epoch | The weights and optimizer state of the last completed epoch | The best weights |
    | Ctrl-C, which waits for the end of a step | The result of every completed step | The best weights |

    Args:
        model: The module to train.
        X: The inputs, with one row per sample along the first axis. Integers reach the model as int64, so that they
            can be indices, unless its first layer is `nn.Linear`. Other inputs are cast to the model's float type.
        y: The targets, with one row per sample. The loss receives them as a NumPy array, or as a tensor when
            compiled: floats in the model's type, integers as int64, and booleans unchanged.
        loss: A function `loss(prediction, target)` that returns the mean loss of a batch as a scalar tensor.
        optimizer: An optimizer instance that was constructed from the model's parameters.
        epochs: The number of passes over the rows. With `resume=True`, it includes the epochs in the checkpoint.
        batch_size: The number of rows per step, or None for all rows. A shorter last batch is trained on too. With
            `nn.BatchNorm1d`, a last batch of one row is merged into the previous batch.
        shuffle: Whether to permute the rows in every epoch.
        seed: Together with `model.epochs_trained`, determines each epoch's row order and dropout masks, so a second
            call does not repeat the first. None samples a seed from the generator that `mg.manual_seed` seeds.
        sample_weight: One non-negative weight per row. The weights are rescaled to mean 1, and passed to `loss` as
            the keyword argument `sample_weight`.
        validation: `(X, y)` or `(X, y, sample_weight)`, whose mean loss is computed after every epoch.
        patience: Stop after this many epochs without a lower validation loss. However the run ends, the weights of
            the best epoch are restored, including buffers and any parameter that the optimizer trains outside the
            model. The optimizer's state is not rolled back. Requires `validation`.
        clip_norm: The maximum global norm of the gradients, as in `optim.clip_grad_norm`. Not allowed with `LBFGS`.
        callback: Called as `callback(history)` after every epoch, in evaluation mode. It may modify the model or the
            optimizer, and stops the run by returning True.
        checkpoint: The path of a checkpoint file. It is written after the first epoch and when the run ends. In
            between it is written at the end of an epoch, at most every 0.5 s, and for at most 5% of the run's time.
            With `patience`, `mg.load` reads the best weights from it, and a resume continues from the last weights.
        resume: Whether to continue the run in `checkpoint`, or start a new one if the file does not exist. On the same
            machine the result equals an uninterrupted run's, bit for bit. The data, layers, loss, optimizer, schedule,
            `batch_size`, `shuffle`, `seed`, `clip_norm` and use of `patience` must match those at the start of that
            run. Hyperparameters and layer settings that a callback changed are restored.
        compile: None compiles if the layers, the loss and the optimizer's `step` are all built in. User-defined code,
            including any subclass of a layer, then runs eagerly, because compilation would skip side effects such as
            `print`. A user-defined update rule is compiled if possible. True also compiles user-defined code, within
            the limits of `mg.compile`. False runs eagerly, as every value does inside `mg.reference_mode()`.
        progress: Whether to show a progress bar on standard error. None shows one only if that is a terminal.
        monitor: Whether to monitor the steps for `explain.report`, and fill `history.layers`. Each layer is measured
            at about 200 steps, and at least once per epoch. The run stays compiled, and its result is unchanged.
        metrics: Functions `f(prediction, target)` of NumPy arrays, by name. Each is called on all validation rows
            after every epoch, and must return a scalar, which is appended to `history.metrics[name]`.

    Returns:
        The `History` of the run.

    Raises:
        TypeError: If `model`, `optimizer`, `loss`, `callback` or `metrics` has the wrong type.
        ValueError: If an argument is invalid, the data is not finite, the schedule reaches a learning rate of zero
            before the last step, or `checkpoint` belongs to a different run.
        FileExistsError: If `checkpoint` exists and `resume` is False.
        CompileError: If `compile=True` and the step cannot be compiled.
        DivergenceError: If a loss or a weight is no longer finite, or the optimizer's state overflows.
    """
    dtype = get_training_dtype(model, optimizer)
    if not callable(loss) or not (callback is None or callable(callback)):
        raise TypeError(f"loss and callback must be functions, got loss={loss!r} and callback={callback!r}")
    epochs = check_integer("epochs", epochs, 1)
    if patience is not None:
        patience = check_integer("patience", patience, 1)
        if validation is None:
            raise ValueError("patience requires validation=(X, y), whose loss selects the best epoch")
    _check_metrics(metrics, has_validation=validation is not None)
    if FLAG.check("resume", resume) and checkpoint is None:
        raise ValueError("resume=True requires checkpoint=path, the file to resume from")
    training_data = prepare_training_data(X, y, sample_weight, dtype)
    validation_data = None if validation is None else prepare_validation_data(validation, training_data, dtype)
    objective = Objective(model, loss, training_data, validation_data)

    process_group = getattr(optimizer, "make_process_group", ProcessGroup)()
    eager_reason = find_eager_reason(objective, optimizer, compile, process_group.compile_blocking_reason)
    history = History(compiled=eager_reason is None, eager_reason=eager_reason)
    trainer = Trainer(
        objective,
        optimizer,
        history,
        batch_size=len(training_data.X) if batch_size is None else check_integer("batch_size", batch_size, 1),
        shuffle=FLAG.check("shuffle", shuffle),
        seed=int(seeding.get_generator(None).integers(2**63)) if seed is None else check_integer("seed", seed, 0),
        clip_norm=None if clip_norm is None else MAX_NORM_RANGE.check("clip_norm", clip_norm),
        restores_best_weights=patience is not None,
        monitor=Monitor(model, optimizer) if FLAG.check("monitor", monitor) else None,
        metrics=dict(metrics or {}),
        process_group=process_group,
        must_compile=bool(compile),
    )

    with process_group.propagate_errors():
        checkpointer = None
        checkpoint_path = process_group.broadcast(None if checkpoint is None else os.fspath(checkpoint))
        if checkpoint_path is not None:
            checkpointer = Checkpointer(checkpoint_path, trainer, epochs, has_callback=callback is not None)
            checkpointer.load_if_present(resume, use_saved_seed=seed is None)
        process_group.synchronize_trainer(trainer, (epochs, patience, callback is None))
        if process_group.rank != 0:
            progress = False
        with _open_progress(progress, history, epochs) as report_progress:
            _run_epochs(trainer, epochs, patience, callback, checkpointer, report_progress)
    return history


def _check_metrics(metrics: object, has_validation: bool) -> None:
    if metrics is None:
        return
    is_valid = isinstance(metrics, Mapping) and all(
        isinstance(name, str) and callable(metric) for name, metric in metrics.items()
    )
    if not is_valid:
        raise TypeError(f'metrics must map names to functions, as in {{"accuracy": f}}, got {metrics!r}')
    if metrics and not has_validation:
        raise ValueError("metrics requires validation=(X, y), the data to compute them on")


@enable_grad()
def _run_epochs(
    trainer: Trainer,
    epochs: int,
    patience: int | None,
    callback: Callable[[History], object] | None,
    checkpointer: Checkpointer | None,
    report_progress: ProgressCallback,
) -> None:
    history = trainer.history
    first_epoch = len(history.loss) + 1

    def run_callback() -> bool:
        """Call `callback`, and return whether it requested a stop on any rank."""
        if callback is None:
            return False
        trainer.model.eval()
        return_value = callback(history)
        if checkpointer is not None:
            checkpointer.on_callback_end()
        should_stop = isinstance(return_value, bool | np.bool_) and bool(return_value)
        return trainer.process_group.reduce_any(should_stop)

    with InterruptGuard() as interrupts, _finalize_on_exit(trainer, checkpointer, interrupts):
        if checkpointer is not None and checkpointer.is_callback_pending and run_callback():
            return
        for epoch in range(first_epoch, epochs + 1):
            if patience is not None and epoch - (history.best_epoch or 0) > patience:
                return
            if epoch == first_epoch or callback is not None:
                trainer.prepare_epochs(epochs)
            epoch_result = trainer.train_epoch(interrupts, report_progress)
            interrupts.enter_critical_section()
            trainer.commit_epoch(epoch_result)
            if checkpointer is not None:
                checkpointer.on_epoch_end()
            interrupts.exit_critical_section()
            report_progress(epoch)
            if run_callback():
                return
            if checkpointer is not None and checkpointer.is_due:
                checkpointer.save_checkpoint()


@contextmanager
def _finalize_on_exit(
    trainer: Trainer, checkpointer: Checkpointer | None, interrupts: InterruptGuard
) -> Iterator[None]:
    """Finalize the run when the block exits, whether it completes, stops early, raises or is interrupted.

    The checkpoint receives the last completed epoch. With `patience`, the model receives the best weights. Otherwise
    an exception rolls back the incomplete epoch, and Ctrl-C keeps the completed steps. The model is left in evaluation
    mode without gradients, unless an error other than divergence occurred before any epoch completed.
    """
    model = trainer.model
    initial_epoch_count = len(trainer.history.loss)
    initial_modes = [(module, module.training) for module in model.modules()]
    initial_grads = {parameter: parameter.grad for parameter in [*model.parameters(), *trainer.optimizer.parameters()]}
    run_error: Exception | None = None

    def has_failed_at_start() -> bool:
        has_new_epochs = len(trainer.history.loss) != initial_epoch_count
        return not has_new_epochs and not isinstance(run_error, DivergenceError | None)

    def reset_modes_and_grads() -> None:
        restores_initial_state = has_failed_at_start()
        model.eval()
        for parameter in [*initial_grads, *trainer.optimizer.parameters()]:
            parameter.grad = initial_grads.get(parameter) if restores_initial_state else None
        if restores_initial_state:
            for module, was_training in initial_modes:
                module.training = was_training

    try:
        yield
        interrupts.enter_critical_section()
    except Exception as error:
        run_error = error
        raise
    finally:
        # The callbacks run in reverse order of registration, even if saving the checkpoint raises.
        with defer_interrupts(), ExitStack() as cleanup_stack:
            cleanup_stack.callback(thread_pool.stop_idle_workers)
            cleanup_stack.callback(reset_modes_and_grads)
            cleanup_stack.callback(_restore_best_weights, trainer)
            if not has_failed_at_start():
                cleanup_stack.callback(trainer.load_eval_weights)
            if trainer.is_mid_epoch and run_error is not None:
                cleanup_stack.callback(trainer.rollback_point.restore_state)
            if checkpointer is not None:
                checkpointer.save_checkpoint(is_final=True)
    interrupts.exit_critical_section()


def _restore_best_weights(trainer: Trainer) -> None:
    best_weights = trainer.best_weights
    if best_weights is None:
        return
    model_weights = {name: array for name, array in best_weights.items() if not name.startswith(RESERVED_PREFIX)}
    try:
        trainer.model.load_state_dict(model_weights)
    except ValueError as error:
        raise ValueError(f"the model has changed since its best epoch, so it keeps its last weights: {error}") from None
    if len(model_weights) < len(best_weights):
        for name, parameter in get_external_parameters(trainer.model, trainer.optimizer).items():
            parameter.data[...] = best_weights.get(name, parameter.data)


def _open_progress(progress: bool | None, history: History, epochs: int) -> AbstractContextManager[ProgressCallback]:
    is_terminal = sys.stderr is not None and sys.stderr.isatty()
    is_enabled = is_terminal if progress is None else FLAG.check("progress", progress)
    if not is_enabled:
        return nullcontext(lambda completed_epochs: None)
    from minigrad.display.progress import open_training_bar  # Imported lazily, because Rich is slow to load.

    def format_status() -> str:
        fields = [f"epoch {len(history.loss)}/{epochs}"]
        for name, losses in (("loss", history.loss), ("val_loss", history.val_loss)):
            if losses:
                fields.append(f"{name} {losses[-1]:.4g}")
        return "  ".join(fields)

    return open_training_bar(epochs, format_status, history.eager_reason)
