"""The request object, its resolution to indices, and one module for each query verb."""
