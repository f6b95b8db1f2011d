"""`torchattn-ops bench` times each op beside torch's own kernel and the installed peers."""
