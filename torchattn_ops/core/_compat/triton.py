"""What differs between Triton releases. Importing this module does not import Triton."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torchattn_ops.core._compat.names import find, missing, require
from torchattn_ops.core._compat.oldest import dotted, release_of
from torchattn_ops.core._compat.toolchain import how_to_get_triton

OLDEST = (3, 5)
OLDEST_GLUON = (3, 6)
NEWEST_TESTED = (3, 9)
# Triton 3.9 warns unless this is given, and later releases turn it off. The softmax counts on it.
COMPILE_OPTIONS = {"enable_fp_fusion": True}


@functools.cache
def release() -> tuple[int, ...]:
    """The installed Triton's major and minor version."""
    import triton

    return release_of(triton.__version__)


@functools.cache
def unavailable() -> str | None:
    """Why there is no Triton to use, if there is none. One that is broken raises."""
    try:
        import triton
    except ModuleNotFoundError as error:
        if error.name != "triton":
            raise
        return f"Triton is not installed; {how_to_get_triton()}"
    if release() < OLDEST:
        return (
            f"Triton {dotted(OLDEST)} or later is needed, and {triton.__version__} is installed; "
            f"{how_to_get_triton()}"
        )
    return None


@functools.cache
def interpreting() -> bool:
    return require("triton", "knobs.runtime.interpret", to="tell whether its interpreter is on")


def without_gluon() -> str | None:
    """Why this release cannot build the sm90 kernels, if it cannot."""
    if release() >= OLDEST_GLUON:
        return None
    return f"they need Triton {dotted(OLDEST_GLUON)} or later, not {dotted(release())}"


def slow_on_rdna() -> str | None:
    """Before 3.6 a lane holds parts of eight rows of a dot's result, and works for each of them."""
    if release() >= (3, 6):
        return None
    return (
        f"Triton 3.6 or later: {dotted(release())} builds the loops of Sage and Sol with about "
        "three times the vector instructions; see docs/amd.md"
    )


def fp32_dot_precision() -> str:
    """An `input_precision` that keeps all the bits of fp32 operands.

    Six bf16 products do, on every GPU's matrix units. Triton 3.5 and the interpreter lack them.
    """
    return "ieee" if interpreting() or release() < (3, 6) else "bf16x6"


@functools.lru_cache(maxsize=64)  # q, k, v and the output mostly have the same
def stride_class(strides: tuple[int, ...] | int) -> tuple[int, ...]:
    """Codes for what a tested release compiles into a kernel about integer arguments.

    That is whether each is 1, whether 16 divides it, and whether it takes 64 bits.
    """
    if isinstance(strides, int):
        strides = (strides,)
    return tuple([1 if n == 1 else 2 * (n % 16 == 0) + 4 * (n >= 2**31) for n in strides])


@functools.cache
def _drivers() -> Any:
    return require("triton.runtime", "driver", to="launch a kernel")


@functools.cache
def _knobs() -> Any:
    return find("triton", "knobs.runtime")


def stream_and_hooks(device: int | None) -> tuple[Any, bool]:
    """The handle of torch's current stream on a device, and whether launch hooks may be set."""
    stream, knobs = _drivers().active.get_current_stream(device), _knobs()
    try:
        return stream, bool(knobs.launch_enter_hook.calls or knobs.launch_exit_hook.calls)
    except AttributeError:  # a hook that is a plain function, or a release without these
        return stream, True


class Entry(NamedTuple):
    """A way to launch a loaded kernel: `run(*grid, stream, *head, *arguments)`.

    It takes addresses in place of tensors, and for the n-th TMA descriptor, the arguments
    `expand(descriptor, n)`.
    """

    run: Callable[..., None]
    head: tuple[Any, ...] = ()
    expand: Callable[[Any, int], list[Any]] = lambda descriptor, n: [descriptor]


Launcher = tuple[Entry, Entry]  # one that skips Triton's launch hooks, and one that calls them


def settle_cache_key(jitted: Any) -> None:
    """Have Triton hash a kernel's source now, before threads compile it.

    The hash depends on which shared functions were hashed before it. In threads that order would
    vary from run to run, and each run would miss the disk cache.
    """
    find(jitted, "cache_key")


def direct_launcher(compiled: Any, is_tested: bool) -> Launcher:
    """Load a compiled kernel on the current device."""
    compiled = compiled.result() if hasattr(compiled, "result") else compiled  # in async mode
    compiled[1, 1, 1]  # loads it, and builds its launcher

    def by_index(x: int, y: int, z: int, stream: Any, *arguments: Any) -> None:
        """The public way, which spends 3 us on describing the launch to hooks."""
        compiled[x, y, z](*arguments, stream=stream)

    run, *head = (find(compiled, name) for name in ("run", "function", "packed_metadata"))
    if not is_tested or run is None or None in head:
        return Entry(by_index), Entry(by_index)
    if release() == (3, 6) and type(run).__name__ == "CudaLauncher":
        return _cuda_entry(compiled), Entry(by_index)
    return Entry(run, (*head, None, None, None)), Entry(by_index)


def _cuda_entry(compiled: Any) -> Entry:
    """Triton 3.6's C launcher itself, for a kernel that needs no scratch memory from Triton.

    The Python around it takes 2 us a launch, and 10 more to encode TMA descriptors anew each time.
    """
    from triton.backends.nvidia import driver

    run, metadata = compiled.run, compiled.packed_metadata
    if run.global_scratch_size or run.profile_scratch_size:  # as under Triton's profiler
        return Entry(run, (compiled.function, metadata, None, None, None))
    launch, descriptors = run.launch, getattr(compiled.metadata, "tensordesc_meta", None) or []
    if descriptors:  # `run.launch` then wraps the C function, so load that again from the cache
        launch = driver.compile_module_from_src(
            src=driver.make_launcher({}, compiled.src.signature, descriptors),
            name="__triton_launcher",
            library_dirs=driver.library_dirs(),
            include_dirs=driver.include_dirs,
            libraries=driver.libraries,
        ).launch
    modes = run.launch_cooperative_grid, run.launch_pdl
    no_scratch, no_hooks = (None, None), (None, None, None)
    return Entry(
        launch,
        (compiled.function, *modes, *no_scratch, metadata, *no_hooks),
        lambda descriptor, n: driver.make_tensordesc_arg(descriptor, descriptors[n]),
    )


def edit_amd_assembly(compiled: Any, edit: Callable[[str], str]) -> None:
    """Assemble a compiled kernel again, once and before it is loaded. NVIDIA's is left alone."""
    compiled = compiled.result() if hasattr(compiled, "result") else compiled  # in async mode
    if compiled.metadata.target.backend != "hip" or hasattr(compiled, "rocmattn_edited"):
        return
    purpose = "avoid RDNA3's dual-issue hazard"
    if "amdgcn" not in compiled.asm:
        raise RuntimeError(f"the assembly is needed to {purpose}; unset TRITON_STORE_BINARY_ONLY")
    if compiled.module is not None or compiled.kernel is not compiled.asm["hsaco"]:
        raise missing("the code object of a kernel that is yet to be loaded", purpose)
    edited = edit(compiled.asm["amdgcn"])
    if edited != compiled.asm["amdgcn"]:
        # A process that found the kernel in the disk cache has not started LLVM yet.
        require("triton._C.libtriton", "llvm.init_targets", to=purpose)()
        backend = require("triton.compiler", "make_backend", to=purpose)(compiled.metadata.target)
        compiled.kernel = backend.make_hsaco(edited, {}, compiled.metadata)
        compiled.asm.update(amdgcn=edited, hsaco=compiled.kernel)
    compiled.rocmattn_edited = True


def launch_hooks() -> Any:
    """Has `add` and `remove`, for functions that Triton calls before each launch."""
    return require("triton", "knobs.runtime.launch_enter_hook", to="time the host")


def cuobjdump() -> str:
    return require("triton", "knobs.nvidia.cuobjdump.path", to="read NVIDIA machine code")


def constants_of(source: Any) -> dict[str, Any]:
    """The constants that a kernel is compiled for, by name."""
    names = require(source, "fn.arg_names", to="read machine code")
    return {names[path[0]]: value for path, value in source.constants.items() if len(path) == 1}


def cached_file(source: Any, metadata: Any, extension: str) -> str:
    """The path of one of a compiled kernel's stages."""
    manager = require("triton.runtime.cache", "get_cache_manager", to="read machine code")
    return manager(metadata.hash).get_file(f"{source.name}.{extension}")


@contextlib.contextmanager
def active_driver(driver: object) -> Iterator[None]:
    drivers = _drivers()
    previous = find(drivers, "_active")  # reading `active` would look for a real GPU
    drivers.set_active(driver)
    try:
        yield
    finally:
        drivers.set_active(previous)
