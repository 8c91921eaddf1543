"""Reads the files that weights are saved in. No code in a file is run, and no tensor is read until it is used."""
