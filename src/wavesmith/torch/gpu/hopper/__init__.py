"""A linear for Hopper, written in Gluon, Triton's lower level.

One warp loads a ring of stages. One or two teams of four warps multiply them. Two teams either share each tile's rows,
or take turns with whole tiles, so that the tensor cores serve one while the other computes its epilogue.
"""
