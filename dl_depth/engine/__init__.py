"""Opens a model, records its passes, and works out figures from them. It knows no command."""
