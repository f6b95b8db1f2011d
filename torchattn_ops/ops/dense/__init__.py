"""SageAttention: quantised dense attention, as `sage`, `sage_varlen`, and both with the LSE."""
