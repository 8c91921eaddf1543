"""What each position of a feature map sees of the input."""
