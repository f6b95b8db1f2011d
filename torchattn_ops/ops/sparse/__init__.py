"""Block-sparse attention: `sol`, `sol_blocks` and `block_sparse`."""
