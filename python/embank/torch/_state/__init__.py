"""What a saved or copied model and its optimizer know of the rows that they go with."""
