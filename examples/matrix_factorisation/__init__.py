"""The demo: matrix factorisation on ratings, with both tables in an embank node."""
