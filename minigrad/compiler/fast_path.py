"""A generated test that a call's arguments match one cache entry, which avoids computing the cache key.

Flattening the arguments and computing their key takes as long as a small model's step. The fast path compares flat
positional arguments with those of an earlier call, and then runs the same `Executor` functions as a cache lookup does.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from minigrad.compiler.arguments import ArgumentKey, Arguments, DuplicateInput, InputSpec
from minigrad.compiler.attribute_names import TENSOR_ARRAY, TENSOR_OP, TENSOR_REQUIRES_GRAD
from minigrad.compiler.codegen import FunctionBuilder
from minigrad.compiler.executor import Executor

MISS = object()  # returned, without side effects, if the call needs a cache lookup

type FastPath = Callable[[tuple[Any, ...]], Any]


def build_fast_path(executor: Executor, arguments: Arguments, keys: tuple[ArgumentKey, ...]) -> FastPath | None:
    """Return a function of `args` that runs a call like `arguments`, or returns `MISS`.

    Return None if `arguments` has keywords, containers or a duplicate input.
    """
    if not arguments.is_flat() or any(type(key) is DuplicateInput for key in keys):
        return None
    builder = FunctionBuilder()
    conditions = list(_generate_argument_conditions(builder, executor, arguments, keys))
    conditions.append(f"{builder.bind(executor.check_guards)}(args, False)")
    guards = executor.replay.recording.guards
    if guards.array_digests:
        conditions.append(f"not {builder.bind(guards.find_changed_arrays)}()")
    body = [
        f"if len(args) == {len(keys)}:",
        f"    [{', '.join(f'x{index}' for index in range(len(keys)))}] = args",
        f"    if {' and '.join(conditions)}:",
        f"        return {builder.bind(executor.run_step)}(args)",
        f"return {builder.bind(MISS)}",
    ]
    return builder.build_function("run_fast_path(args)", body)


def _generate_argument_conditions(
    builder: FunctionBuilder, executor: Executor, arguments: Arguments, keys: tuple[ArgumentKey, ...]
) -> Iterator[str]:
    """Yield conditions on the locals `x0`, `x1`, ... that are sufficient for them to have the cache keys `keys`."""
    bind = builder.bind
    names_by_spec: dict[InputSpec, list[str]] = {}
    for index, (leaf, key) in enumerate(zip(arguments.leaves, keys, strict=True)):
        name = f"x{index}"
        if type(key) is not InputSpec:
            yield f"{name} is {bind(leaf)}"
            continue
        yield f"type({name}) is {bind(type(leaf))}"
        if key.kind == "float":
            continue
        array = name
        if key.kind == "tensor":
            array = f"{name}.{TENSOR_ARRAY}"
            yield f"{name}.{TENSOR_REQUIRES_GRAD} is {key.requires_grad}"
            yield f"id({name}) not in {bind(executor.replay.captured_tensor_ids)}"
            if key.requires_grad:
                yield f"({name}.{TENSOR_OP} is None) is {key.is_leaf}"
        yield f"{array}.shape == {leaf.shape}"
        yield f"{array}.dtype in {bind((leaf.dtype,))}"  # `in` tests identity first, so it is faster than `==`
        names_by_spec.setdefault(key, []).append(name)
    # Passing one object twice has a different key.
    for names in names_by_spec.values():
        yield from (f"{first} is not {second}" for first, second in itertools.combinations(names, 2))
