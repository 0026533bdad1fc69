"""From what the user asked for to a model that is built, checked and ready to run."""
