"""A linear for Hopper, written in Gluon, Triton's lower level.

One warp loads a ring of stages. One or two teams of four warps multiply them, and meet only at the loader's barriers.
So they drift apart, and the tensor cores serve one while the other computes its epilogue.
"""
