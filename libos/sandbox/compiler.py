"""The two steps of a build, and the engine settings that compiled code is tied to.

Each step runs as a script in a process of its own, in the build's scratch folder: the tools
start thread pools, take 500 MB and ignore Ctrl-C. This file imports nothing of libos.
"""

import sys
from pathlib import Path

import wasmtime
from wasmtime.component import Component

WASM_STACK_BYTES = 2 * 1024 * 1024  # the most that wasmtime's Python binding allows


def new_engine() -> wasmtime.Engine:
    config = wasmtime.Config()
    config.epoch_interruption = True
    config.max_wasm_stack = WASM_STACK_BYTES
    config.macos_use_mach_ports = False  # they don't survive fork()
    return wasmtime.Engine(config)


def snapshot() -> None:
    """Start CPython, run the top level of the guest's `main`, and save the memory."""
    import componentize_py

    componentize_py.componentize(
        wit_path=["world.wit"],
        worlds=["guest"],
        features=[],
        all_features=False,
        world_module=None,
        python_path=["source"],
        module_worlds=[],
        app_name="main",
        output_path="guest.wasm",
        stub_wasi=False,
        import_interface_names=[],
        export_interface_names=[],
        full_names=False,
        intersect_world=None,
    )


def translate() -> None:
    """Compile the snapshot to machine code."""
    Path("guest.cwasm").write_bytes(Component.from_file(new_engine(), "guest.wasm").serialize())


if __name__ == "__main__":
    {"snapshot": snapshot, "translate": translate}[sys.argv[1]]()
