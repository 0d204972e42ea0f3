"""The way from a lookup's gradients to the push that an optimizer's step makes."""
