"""Converters of the public sample sets that train `lite`, one module for each."""
