"""The write routes, and the validation of what they take."""
