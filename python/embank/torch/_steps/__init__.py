"""The way from an optimizer's step to a push."""
