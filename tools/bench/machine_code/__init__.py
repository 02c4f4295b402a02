"""The machine code of GPU kernels beside Triton's, which needs no GPU."""
