"""Whole AMD kernels: a GEMM or an elementwise pass, around epilogue code from the one compiler.

operation → assembling → (gemm or elementwise), written into a builder → abi.finish, with the hazard pass → chain
"""
