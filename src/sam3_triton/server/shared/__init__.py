"""What the supervisor, the HTTP port and the models inside Triton must agree on."""
