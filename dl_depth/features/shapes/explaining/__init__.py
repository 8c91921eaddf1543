"""Rules that explain a shape failure from the trace. They need no torch.

A rule returns a list of `Fault`s, the likeliest first. Each is one possible explanation, with the edits that would mend
it. A rule that does not apply returns an empty list. No rule decides: `mending` runs the edits and keeps the best.
"""
