"""What is known of a table without its rows. Summaries of its parts add up to that of the whole."""
