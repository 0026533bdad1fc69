"""An ML back end for Label Studio."""
