"""CSV as people save it: finding the table in the text, reading its numbers, and writing it back."""
