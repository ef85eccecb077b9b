"""The visual classifiers of a concept bank: a linear probe and prototype matching."""
