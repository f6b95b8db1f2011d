"""The profile that `torchattn-ops tune` saves, and that routing and `patch_sdpa` follow."""
