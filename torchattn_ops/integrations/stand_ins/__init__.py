"""Stand-ins for other packages' attention. table.py lists them."""
