"""Make Triton's interpreter refuse a load or a store outside the tensors of its launch.

By itself it reads whatever lies there, which seldom changes a result, and faults on a GPU.
"""


def extent(tensor):
    """Its own bytes, not its storage's: a plan's scratch buffers all lie in one workspace."""
    last = sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def install():
    try:
        from triton.runtime import interpreter
    except ImportError:
        return
    builder, executor = interpreter.InterpreterBuilder, interpreter.GridExecutor
    load, store, launch = builder.create_masked_load, builder.create_masked_store, executor.__call__
    extents = []

    def check(pointers, mask):
        addresses = pointers.data[mask.data.astype(bool)]
        if addresses.size:
            size = -(-pointers.get_element_ty().primitive_bitwidth // 8)
            first, last = int(addresses.min()), int(addresses.max()) + size
            is_inside = any(start <= first and last <= end for start, end in extents)
            assert is_inside, "a kernel reaches outside its tensors"

    def checked_load(self, pointers, mask, *args):
        check(pointers, mask)
        return load(self, pointers, mask, *args)

    def checked_store(self, pointers, values, mask, *args):
        check(pointers, mask)
        return store(self, pointers, values, mask, *args)

    def checked_launch(self, *args, **kwargs):
        tensors = (x for x in (*args, *kwargs.values()) if hasattr(x, "untyped_storage"))
        extents[:] = map(extent, tensors)
        return launch(self, *args, **kwargs)

    builder.create_masked_load, builder.create_masked_store = checked_load, checked_store
    executor.__call__ = checked_launch
