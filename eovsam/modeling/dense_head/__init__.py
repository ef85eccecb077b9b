"""The dense head, which finds any name in F_siglip and returns scored masks with static shapes.

Its trained layers read only similarities, never an embedding, so they cannot memorize a class.

In shapes, P = h * w is the patch count, H by W = 4h by 4w the mask grid, Q the proposal count, K
the class count, V the noun count, and C SigLIP's width.
"""
