"""What every op is built on: its spec and registration, routing, plans and kernel launches."""
