"""`torchattn-ops tune` measures tiles, routes and SDPA thresholds, and saves a profile."""
