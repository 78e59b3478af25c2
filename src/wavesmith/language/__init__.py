"""Expressions, their graph and the functions that they may call. Shared by the compiler and the judge."""
