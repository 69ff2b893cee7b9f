"""Speed on one machine."""
