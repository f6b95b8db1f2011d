"""SageAttention: quantised dense attention, as `sage`, `sage_with_lse` and `sage_varlen`."""
