"""Lets a pass carry on after a shape mistake, as if it had been fixed.

`diagnosis` runs the pass. It gets explanations from `mismatches` for an operator, from `layer_checks` for a layer that
checks its input in Python, from `divisors` for a constructor, from `overflows` for a number that is too large, and from
`variations` by trial. `editing` applies them.
"""
