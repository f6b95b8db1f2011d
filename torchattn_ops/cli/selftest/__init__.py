"""The self-test of `torchattn-ops doctor`. It runs in another process, which may abort."""
