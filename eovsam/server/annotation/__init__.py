"""The annotation web page of `eovsam app`: its routes, storage and static files."""
