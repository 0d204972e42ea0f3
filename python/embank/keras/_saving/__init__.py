"""What a saved model says of its tables, and how it finds them again."""
