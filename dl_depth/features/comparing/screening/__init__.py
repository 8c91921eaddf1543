"""Many candidates of one model, each reduced to a row of metrics."""
