"""What `torchattn-ops tune` measures, and how. Every kernel runs in another process."""
