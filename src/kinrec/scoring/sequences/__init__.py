"""The stages that read the order, times, sessions and types of events. They run where every domain has times."""
