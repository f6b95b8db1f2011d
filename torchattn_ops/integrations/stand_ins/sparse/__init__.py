"""The stand-ins for block-sparse kernels. Each is a layer over `block_sparse`."""
