"""The arithmetic under the rules: geometry, order statistics and compiled kernels."""
