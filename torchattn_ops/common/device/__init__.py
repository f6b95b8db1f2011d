"""What the kernels share. Everything here runs on the device."""
