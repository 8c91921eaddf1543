"""--fit: the largest step that fits in some memory, and the changes that would make the given one fit."""
