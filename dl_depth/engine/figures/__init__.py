"""Depth, receptive field, memory, layers and blocks, each a pure function of a trace."""
