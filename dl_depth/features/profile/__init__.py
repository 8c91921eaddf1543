"""The report of one model, the plan that asks for it, and the passes that a plan adds to it."""
