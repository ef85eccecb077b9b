"""The concept bank file format, and the importer for the ConceptBank authors' files."""
