"""Reading the column that says when each row happened. It loads pandas and PyArrow."""
