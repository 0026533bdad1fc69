"""A request and its answer on the way between a client and the `pipeline` model."""
