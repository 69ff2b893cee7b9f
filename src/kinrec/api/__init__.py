"""The public Python interface: ids in and out."""
