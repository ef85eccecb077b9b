"""Class heads: an encoded class list, and the rule that scores masks against it."""
