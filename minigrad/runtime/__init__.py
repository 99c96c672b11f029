"""The runtime under the kernels: launching, compilation and caching, threads, and native replay.

| Modules | Job |
|---|---|
| `launch` | Run a kernel call immediately, or record it |
| `jit`, `cache`, `fingerprint` | Compile kernels with numba, and cache the machine code on disk |
| `user_kernels` | Validate and launch user-defined kernels |
| `code_origin`, `references` | Find which package a function belongs to, and which variables it refers to |
| `threads`, `thread_pool`, `atomics`, `autotuner` | Partition a call, and run the partitions in parallel |
| `program`, `call_table`, `fused_calls`, `staging` | Replay recorded calls in native code |
| `simd`, `pointers`, `hardware` | Emit vector instructions for the host CPU |
"""
