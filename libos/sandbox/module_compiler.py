"""Compile the core module on stdin to stdout, and the engine settings that its code is tied to.

This runs as a script in a process of its own, since wasmtime puts no bound on compiling. Its
arguments are the most seconds and bytes that it may take. It imports nothing of libos.
"""

import resource
import sys

import wasmtime


def new_engine() -> wasmtime.Engine:
    config = wasmtime.Config()
    config.epoch_interruption = True
    config.max_wasm_stack = 2 * 1024 * 1024
    config.macos_use_mach_ports = False  # they don't survive fork()
    config.parallel_compilation = False
    config.wasm_threads = False  # an atomic wait can't be interrupted
    config.wasm_gc = False  # a second heap
    config.cranelift_nan_canonicalization = True
    config.wasm_relaxed_simd_deterministic = True
    return wasmtime.Engine(config)


if __name__ == "__main__":
    seconds, memory = map(int, sys.argv[1:])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
    resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
    try:
        sys.stdout.buffer.write(wasmtime.Module(new_engine(), sys.stdin.buffer.read()).serialize())
    except wasmtime.WasmtimeError as error:
        sys.exit(str(error))
