"""Input tables, the event log, and the interaction matrices that are derived from it."""
