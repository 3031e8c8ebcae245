"""The entry points that users call, and the wiring that joins the features to the core."""
