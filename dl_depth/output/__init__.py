"""Results, the documents that views make of them, and the formats in which those are written."""
