"""The live view of an env in a browser, on the `viser` library."""
