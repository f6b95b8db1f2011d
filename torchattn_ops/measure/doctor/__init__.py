"""`torchattn-ops doctor` reports versions and routes, and tests every usable backend."""
