"""The parts of `torchattn-ops bench`."""
