"""What Sage and the sparse ops share: checks, visibility, tiles, quantisation and device code."""
