"""One module for each kind of result: what to show, in no particular format."""
