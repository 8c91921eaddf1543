"""Tries code to paste before it is shown: the very text, in the user's function, in memory."""
