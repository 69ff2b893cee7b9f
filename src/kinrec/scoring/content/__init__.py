"""Item and user attributes in the pipeline: their encoding, the features computed from it, and new items."""
