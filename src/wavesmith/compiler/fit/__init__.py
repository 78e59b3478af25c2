"""Fit one-input expressions. In: part of a source graph. Out: graphs of primitives that may replace it.

parts (what to fit) → allowances (how closely) → curve (its values and asymptotes) → forms (shapes to try) → corridor
(coefficients) → search, rough (recipes with cheaper steps) → choosing (the cheapest that passes)

A part is tabulated in float64, with extra points wherever interval arithmetic says that a spike could hide. For each
form that suits its asymptotes, a linear program finds the fewest terms, in packed f16 where the bound allows. At
`output` the recipes of `fast` are candidates too, as they are and with rough steps.
"""
