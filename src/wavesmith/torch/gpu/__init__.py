"""The operators on a GPU. Only this package needs Triton, and it is imported at the first call there."""
