"""What some rows look like, without the rows: a `Profile` of named parts, and the accumulator that measures them."""
