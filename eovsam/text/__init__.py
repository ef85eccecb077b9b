"""Class names: parsing class lists, noun tables, and encoding names as text embeddings."""
